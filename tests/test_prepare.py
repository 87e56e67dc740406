"""On random letters no honest figure is under 2 bits a byte, and a learnt text is far under."""

import math
import shutil
from pathlib import Path

import pytest
import torch
from conftest import (
    PAIRS,
    STORIES,
    data_of,
    fit,
    json_tokenizer,
    letters,
    probed,
    rows_of,
    saved,
    small,
    write,
)
from torch.testing import assert_close

import nanodlm
import train
from harness import likelihood

RANDOM = "--tokenizer=chars --loss=ar --width=32 --batch_size=16 --eval_size=64"


def bits(flags, data):
    fit(f"{RANDOM} {flags} --out_dir=run", data=data)
    figure = rows_of("run/log.jsonl")[-1]["bits_per_byte"]
    shutil.move("run", f"run{len(list(Path().glob('run*')))}")
    return figure


def assert_no_validation(flags, capsys):
    train.main([*flags, "--max_steps=1", "--out_dir=unvalidated"])
    assert "no row of text that was not trained on" in capsys.readouterr().err
    assert "val_loss" not in rows_of("unvalidated/log.jsonl")[-1]
    shutil.rmtree("unvalidated")


def test_a_validation_file_inside_the_training_folder_is_not_trained_on():
    Path("corpus").mkdir()
    Path("corpus/train.txt").write_text(letters(100))
    Path("corpus/val.txt").write_text(letters(200, seed=1))
    assert bits("--val_data=corpus/val.txt --max_steps=150", "corpus") > 2
    assert len(data_of("run1").rows.stream) == 101


def test_validation_leaves_out_passages_that_were_trained_on(capsys):
    Path("a.txt").write_text(letters(300))
    Path("b.txt").write_text(letters(150, seed=1) + letters(300)[7:])
    assert bits("--val_data=b.txt --max_steps=200", "a.txt") > 1.9
    assert "in the training text too, and are left out" in capsys.readouterr().err
    shutil.copy("a.txt", "copy.txt")
    assert_no_validation(small(f"{RANDOM} --val_data=copy.txt", "a.txt"), capsys)


def test_a_fine_tune_never_validates_on_what_its_source_learnt(capsys):
    Path("a.txt").write_text(letters(3000))
    Path("b.txt").write_text(letters(3000, seed=1) + letters(3000)[500:1000])
    fit(f"{RANDOM} --max_steps=1 --out_dir=source", data="a.txt")
    for flags in "--init_from=source --data=b.txt", "--init_from=demo-tales --max_docs=20":
        assert_no_validation(flags.split(), capsys)


def test_an_older_checkpoints_text_is_known_again_in_another_corpus():
    write("some.jsonl", [{"text": story} for story in STORIES[50:53]])
    with pytest.raises(ValueError, match="no row of text that was not trained on"):
        probed("corruption --ckpt=demo-tales --data=some.jsonl --eval_size=20")


def test_new_validation_text_does_not_change_a_resumed_runs_training_set():
    Path("val.txt").write_text(STORIES[20])
    fit("--max_steps=6 --lr_decay=0 --out_dir=whole")
    fit("--max_steps=3 --lr_decay=0 --out_dir=halves")
    train.main(["--resume", "--out_dir=halves", "--max_steps=6", "--val_data=val.txt"])
    assert_close(saved("whole")["model"], saved("halves")["model"], rtol=0, atol=0)


def test_a_run_whose_data_has_changed_goes_on_from_the_cache_or_is_refused(capsys):
    fit("--max_steps=1 --out_dir=run")
    write("stories.jsonl", [{"text": story} for story in STORIES[9:11]])
    train.main(["--resume", "--out_dir=run", "--max_steps=2"])
    assert "goes on with its tokens from the cache" in capsys.readouterr().err
    shutil.rmtree("out/cache")
    with pytest.raises(ValueError, match="is not the run's: restore it"):
        train.main(["--resume", "--out_dir=run", "--max_steps=3"])


def test_too_little_text_gives_both_lengths():
    Path("a.txt").write_text("a b")
    with pytest.raises(ValueError, match="has 3 tokens to train on, and a row takes 14"):
        fit("", data="a.txt")


def held_out_of(flags, data):
    fit(f"{flags} --max_steps=1 --eval_size=50 --out_dir=run", data=data)
    return data_of("run").held_out


def test_bytes_are_the_sources_even_where_a_row_cuts_a_character():
    Path("a.txt").write_text(letters(4000, [chr(0x4E00 + i) for i in range(3000)]))
    held_out = held_out_of(f"--tokenizer={json_tokenizer('llama')}", "a.txt")
    assert held_out.sizes.mean() == pytest.approx(14, rel=0.01)  # each token is one byte


def test_bytes_are_the_sources_with_a_tokenizer_that_has_no_decoder():
    molecules = [letters(20, "CcNO1=", seed) for seed in range(300)]
    Path("a.txt").write_text("\n".join(molecules))
    flags = f"--tokenizer={json_tokenizer('bare', molecules, 30)} --lines --pack=False --length=24"
    assert set(held_out_of(flags, "a.txt").sizes) == {20}
    assert " " not in nanodlm.load("run").sample(steps=4)[0].text


@pytest.mark.parametrize("length", [12, 48])
def test_perplexity_counts_a_records_tokens_and_not_its_padding(length):
    Path("a.txt").write_text("\n".join(letters(10, seed=seed) for seed in range(300)))
    held_out = held_out_of(f"--tokenizer=chars --lines --pack=False --length={length}", "a.txt")
    figures = likelihood.per_token_and_byte(
        torch.full((len(held_out.counts),), 10 * math.log(4)), held_out
    )
    assert (figures["nelbo_ppl"], figures["bits_per_byte"]) == pytest.approx((4 ** (10 / 11), 2))


def test_a_run_resumes_on_its_cached_tokens_where_its_text_would_now_be_refused():
    fit(f"--tokenizer={json_tokenizer('bare')} --max_steps=1 --out_dir=run")
    write("stories.jsonl", [{"text": "937Ж"}])
    train.main(["--resume", "--out_dir=run", "--max_steps=2"])
    assert saved("run")["step"] == 2


def test_a_file_of_pairs_too_long_for_its_rows_is_told_the_length_that_holds_them(capsys):
    short = [{"question": f"{n}", "answer": "ab"} for n in range(100, 200)]
    long = [{"question": f"{n}", "answer": "ab" * 10} for n in range(200, 210)]
    write("a.jsonl", long + short)
    fit(f"{PAIRS} --max_steps=1 --out_dir=run", data="a.jsonl")
    said = capsys.readouterr().err
    assert "10 of the 110 pairs" in said and "--length=26 would hold them all" in said
    assert saved("run")["answer_length"] == 3
    write("b.jsonl", long + short[:2])
    with pytest.raises(ValueError, match="10 of the 12 pairs .* --length=26 would hold"):
        fit(f"{PAIRS} --max_steps=1", data="b.jsonl")


def test_validation_holds_out_whole_pairs_whose_questions_were_never_trained_on():
    new = [{"question": f"q{n}", "answer": "a"} for n in range(200)]
    asked_again = [{"question": f"q{n}", "answer": "b"} for n in range(5)]
    write("a.jsonl", new + asked_again)
    x, _, given = held_out_of(PAIRS, "a.jsonl").batch
    tokenizer = nanodlm.load("run").tokenizer
    texts = [tokenizer.decode(row, "|").strip("|") for row in x.tolist()]
    assert texts == [f"q{n}|a" for n in range(200 - len(texts), 200)] and len(texts) >= 3
    assert (~given).sum(1).tolist() == [2] * len(texts)


def test_validation_counts_no_answer_as_exact_that_its_tokenizer_spells_another_way():
    write("a.jsonl", [{"question": f"{n}", "answer": "-3.14"} for n in range(100, 400)])
    bert = json_tokenizer("bert", ["0123456789 -3.14", *map(str, range(400))], 40)
    flags = "--source_column=question --text_column=answer --loss=ar --max_steps=60 --out_dir=run"
    fit(f"--tokenizer={bert} {flags}", data="a.jsonl")
    row = rows_of("run/log.jsonl")[-1]
    assert row["sample"].replace(" ", "") == row["reference"] == "-3.14" and row["exact"] == 0
