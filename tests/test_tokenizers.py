"""Characters, bytes and tokenizer.json; records; and separate validation text."""

import json
import random
from pathlib import Path

import pytest
from conftest import SMALL, rows_of, write_stories

import export
import nanodlm
import train
from nanodlm import data, loading, training_data
from nanodlm.corpus import Corpus, of_run


def fit(flags):
    train.main([*SMALL.replace(" --vocab_size=300", "").split(), "--out_dir=run", *flags.split()])
    return nanodlm.load("run")


@pytest.mark.parametrize("loss", ["duo", "masked", "ar"])
def test_characters_are_the_true_alphabet_and_travel_with_the_weights(loss):
    Path("genome.fa").write_text("GATTACA" * 300)
    model = fit(f"--loss={loss} --data=genome.fa --tokenizer=chars --max_steps=2")
    assert model.config.vocab_size == 5 and model.tokenizer.encode(["ACGT"]) == [[0, 1, 2, 3]]
    train.main(["--resume", "--out_dir=run", "--max_steps=3"])
    export.main(["--ckpt=run", "--out=shared.pt"])
    Path("genome.fa").unlink()
    shared = nanodlm.load("shared.pt")
    assert shared.config.data == "genome.fa"  # and not where it lay
    assert shared.sample(prompt="GAT")[0].text.startswith("GAT")
    with pytest.raises(ValueError, match="training text had no 'N'"):
        shared.sample(prompt="GAN")


def test_bytes_spell_anything():
    model = fit(f"--data={write_stories('a.jsonl')} --tokenizer=bytes --max_steps=1")
    assert model.config.vocab_size == 257 and len(model.tokenizer.encode(["é🙂"])[0]) == 6
    assert model.sample(prompt="a ")[0].text.startswith("a ")  # no token holds a word's space


def test_a_tokenizer_json_of_more_than_65536_tokens():
    tokenizers = pytest.importorskip("tokenizers")
    words = tokenizers.models.WordLevel({f"w{i}": i for i in range(70_000)}, "w0")
    theirs = tokenizers.Tokenizer(words)
    theirs.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    theirs.enable_truncation(4)
    theirs.save("tokenizer.json")
    Path("a.txt").write_text("w69999 w1 w65536 " * 200)
    model = fit("--loss=ar --data=a.txt --tokenizer=tokenizer.json --max_steps=1")
    Path("tokenizer.json").unlink()
    assert (model.config.vocab_size, model.tokenizer.eos) == (70_001, 70_000)
    stream = loading.tokens_of(Corpus("a.txt"), model.tokenizer).stream  # from the cache
    assert stream.tolist() == [69_999, 1, 65_536] * 200 + [70_000]
    train.main(["--resume", "--out_dir=run", "--max_steps=2"])
    assert nanodlm.load("run").sample(prompt="w69999")[0].text.startswith("w69999 w")


@pytest.mark.hub
def test_a_tokenizer_by_hub_id():
    name = "openai-community/gpt2"
    model = fit(f"--data={write_stories('a.jsonl')} --tokenizer={name} --max_steps=1")
    assert model.config.vocab_size == 50_257
    texts = ["Hello, wörld.\n", f"a{data.END}b"]
    assert model.tokenizer.encode(texts) == data.BPE().encode(texts)


def brackets(chance, pairs):
    if not pairs:
        return ""
    inner, (left, right) = chance.randrange(pairs), chance.choice(["()", "[]"])
    return left + brackets(chance, inner) + right + brackets(chance, pairs - 1 - inner)


def write_brackets(name, count):
    chance = random.Random(name)
    records = [brackets(chance, chance.randint(1, 4)) for _ in range(count)]
    Path(name).write_text("\n".join(records) + "\n")
    return records


def test_each_line_is_one_whole_row_and_val_data_is_what_validates(capsys):
    records, others = write_brackets("x.smi", 200), write_brackets("y.smi", 4)
    flags = "--data=x.smi --tokenizer=chars --pack=False --max_steps=1"
    model = fit(f"{flags} --lines --val_data=y.smi")
    c, start = loading.read("run")
    run = train.Run(c, start, of_run(c), model.device)

    def texts(rows):
        return [model.tokenizer.decode(row).replace(data.END, "") for row in rows.tolist()]

    assert texts(run.rows.spread(999)[0]) == records and texts(run.held_out[0]) == others
    c.val_data = ""
    tokens = training_data.tokenise(c, start, of_run(c))
    parts = (training_data.sequences(c, tokens, split).spread(999)[0] for split in (False, True))
    assert sum(map(texts, parts), []) == records
    assert "are cut" not in capsys.readouterr().err
    fit(f"{flags} --eval_size=0 --out_dir=other")
    assert "--lines makes each line" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["duo", "masked", "ar"])
def test_samples_of_a_bracket_language_are_whole_valid_records(loss):
    def valid(text):
        shorter = text.replace("()", "").replace("[]", "")
        return not shorter or (shorter != text and valid(shorter))

    write_brackets("x.txt", 20_000)
    flags = (
        "--data=x.txt --lines --tokenizer=chars --pack=False --length=10 --width=64 --batch_size=64"
    )
    flags += f" --loss={loss} --preset=tiny --weight_decay=0 --max_steps=2000 --out_dir=run"
    train.main(flags.split())
    steps = {"steps": 64, "polish": 16, "temperature": 0.7} if loss == "duo" else {}
    found = nanodlm.load("run").sample(num_samples=200, batch_size=200, **steps)
    assert sum(bool(s.text) and valid(s.text) for s in found) >= 180


def test_the_run_folder_has_its_settings_and_a_board():
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    fit(f"--data={write_stories('a.jsonl')} --tokenizer=bytes --max_steps=3 --tensorboard")
    assert json.loads(Path("run/config.json").read_text())["width"] == 16
    board, log = reader.EventAccumulator("run").Reload(), rows_of("run/log.jsonl")
    assert [e.value for e in board.Scalars("loss")] == pytest.approx([r["loss"] for r in log])
    assert board.Scalars("bits_per_byte")[0].step == 3
