"""Figures that a paper could cite: one path, like against like, and text never trained on."""

import json
import math
from pathlib import Path

import pytest
import torch
from conftest import ROOT, fit, rows_of, saved

import config
import probe
import sample
from nanodlm import checkpoint, corpus, data, loading, pretrained, scoring
from probes import figures
from probes.context import ProbeContext, Settings

LINES = (ROOT / "assets" / "andersen.jsonl").read_text(encoding="utf-8").splitlines()
STORIES = [json.loads(line)["text"] for line in LINES[:60]]


@pytest.fixture(autouse=True)
def no_figures(monkeypatch):
    monkeypatch.setattr(figures, "save", lambda *_: None)


def write(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def probed(line):
    probe.main([*line.split(), "--out_dir=."])
    return rows_of(f"{line.split()[0]}.jsonl")


class Letters:
    """A scorer to which every character matters, space included."""

    name, window, device = "letters", 64, torch.device("cpu")

    def __init__(self, *_):
        pass

    def encode(self, text):
        return list(text.encode())

    def surprise(self, tokens):
        return tokens[:, 1:] / 20

    def feature(self, text):
        return torch.tensor([len(text) / 20, *(float(text.count(letter)) for letter in "aeiou")])


def test_sample_and_score_give_the_same_figures(runs, monkeypatch, capsys):
    monkeypatch.setattr(pretrained, "Scorer", Letters)
    line = [f"--ckpt={runs['duo']}", "--prompt= a b c d", "--scorer=letters", "--out=a.jsonl"]
    sample.main(line)
    said = capsys.readouterr().err
    (row,) = probed("score --texts=a.jsonl --scorer=letters")
    assert f"entropy {row['entropy']:.2f}; gen_ppl {row['gen_ppl']:.1f}" in said


def test_a_file_beside_itself_is_its_own_equal(monkeypatch):
    pytest.importorskip("mauve")
    monkeypatch.setattr(pretrained, "Scorer", Letters)
    write("a.jsonl", [{"text": story[: 40 + 9 * i]} for i, story in enumerate(STORIES)])
    ours, real = probed("score --texts=a.jsonl --data=a.jsonl --metrics=mauve --scorer=letters")
    assert ours["mauve"] == pytest.approx(1, abs=0.01)
    assert all(ours[key] == real[key] for key in real.keys() - {"texts"})


def test_a_texts_figures_depend_on_that_text_alone(capsys):
    write("a.jsonl", [{"text": "a b c d", "other": "e f g h i", "tokens": [1, 1, 2, 2]}])
    write("b.jsonl", [{"body": story} for story in STORIES[:9]])
    write("c.jsonl", [{"text": story} for story in STORIES[9:20]])
    (alone,) = probed("score --texts=a.jsonl --scorer=none")
    line = "score --texts=a.jsonl,a.jsonl --data=b.jsonl,c.jsonl --scorer=none --max_docs=10"
    first, other, *real = probed(f"{line} --text_column=text,other,body,text")
    assert first["entropy"] == alone["entropy"] == pytest.approx(math.log(2))
    assert other["entropy"] == pytest.approx(math.log(5))
    assert [row["n"] for row in real] == [9, 10, 9, 10] and first["bar_n"] == 19
    assert "rests on only 19 real texts" in capsys.readouterr().err


def test_training_reads_several_files_each_with_its_column():
    write("a.jsonl", [{"body": STORIES[0]}])
    write("b.jsonl", [{"text": STORIES[1]}])
    write("both.jsonl", [{"text": story} for story in STORIES[:2]])
    fit("--data=a.jsonl,b.jsonl --text_column=body,text --max_steps=1 --out_dir=two")
    fit("--data=both.jsonl --max_steps=1 --out_dir=one")
    assert saved("two")["tokens"] == saved("one")["tokens"]
    assert probed("nelbo --ckpt=two --eval_size=2")[0]["held_out"] == "yes"


def test_bits_per_byte_charges_a_rows_16_tokens_to_its_14_bytes():
    Path("a.txt").write_text("é" * 3000)
    fit("--vocab_size=257 --lr=1e-12 --muon_lr=0 --max_steps=1 --out_dir=run", data="a.txt")
    for row in rows_of("run/log.jsonl")[-1], probed("nelbo --ckpt=run --eval_size=4")[0]:
        assert row["bits_per_byte"] == pytest.approx(math.log2(row["nelbo_ppl"]) * 16 / 14, 1e-4)


def held_out_text(run, **settings):
    model = loading.load(run)
    lab = ProbeContext(Settings(eval_size=10**6, **settings), [model])
    ((name, rows),) = lab.held_out(model)
    text = model.tokenizer.decode(rows[:, 1:-1].flatten().tolist())
    return text, lab.kept["held out", run, name]


@pytest.mark.parametrize("first_format", [False, True])
def test_probes_never_score_training_text_unawares(first_format, capsys):
    fit("--max_docs=4 --max_steps=1 --out_dir=run")
    if first_format:
        checkpoint.save(
            Path("run/ckpt.pt"), {k: v for k, v in saved("run").items() if k != "trained_on"}
        )
    with Path("stories.jsonl").open("a") as file:
        file.write(json.dumps({"text": "One more line. " * 5}) + "\n")
    text, sure = held_out_text("run", data="stories.jsonl")
    assert sure == "yes" and STORIES[4][:200] in text and "One more line." in text
    assert not any(story[:200] in text for story in STORIES[:4])
    with pytest.raises(ValueError, match="0 tokens that run was not trained on.*--max_docs=0"):
        held_out_text("run", max_docs=2)
    write("shuffled.jsonl", rows_of("stories.jsonl")[::-1])
    assert held_out_text("run", data="shuffled.jsonl")[1] == "unknown"
    assert "cannot be known" in capsys.readouterr().err


def test_a_fine_tune_remembers_what_its_source_was_trained_on():
    fit("--max_steps=1 --out_dir=source")
    fit("--init_from=source --max_docs=2 --max_steps=1 --out_dir=run")
    assert held_out_text("run", data="stories.jsonl") == held_out_text("source")


@pytest.mark.parametrize(
    ("line", "idle"),
    [
        ("score --texts=a.jsonl --scorer=none", "--batch_size=4"),
        ("transitions", "--seed=1"),
        ("window --ckpt=FLOW --sweep=0 --steps=2 --num_samples=2 --scorer=none", "--ace_lambda=2"),
    ],
)
def test_a_flag_that_a_probe_does_not_read_is_named_and_changes_nothing(runs, line, idle, capsys):
    write("a.jsonl", [{"text": STORIES[0]}])
    plain = probed(line := line.replace("FLOW", runs["flow"]))
    assert "does not use" not in capsys.readouterr().err
    assert probed(f"{line} {idle}") == plain
    assert f"does not use {idle.partition('=')[0]}\n" in capsys.readouterr().err


def test_score_names_every_file_that_it_skips(capsys):
    Path("folder").mkdir()
    for name in "a.txt", "b.docx", ".c.txt":
        Path("folder", name).write_text("some words to score")
    assert probed("score --texts=folder --scorer=none")[0]["n"] == 1
    said = capsys.readouterr().err
    assert "b.docx" in said and ".c.txt" in said


def test_tables_have_intervals_and_whole_names_and_fit_a_terminal():
    names = [f"{'long-' * 15}{i}" for i in range(6)]
    figure = {f"rep_{k}": 0.5 for k in range(6)} | {f"rep_{k}_ci": [0.4, 0.6] for k in range(6)}
    rows = [{"ckpt": name} | figure | {"rep_0": i / 10} for i, name in enumerate(names)]
    table = figures.table(rows)
    assert all(name in table for name in names) and "10.00% [40.00, 60.00]" in table
    assert max(map(len, table.splitlines())) <= figures.SCREEN


def test_the_nelbo_table_has_a_row_for_each_noise_level(runs, capsys):
    assert len(probed(f"nelbo --ckpt={runs['duo']} --eval_size=2")) == 41
    assert len(capsys.readouterr().out.splitlines()) < 22


def test_the_ace_papers_reference_is_xsums_articles_of_50_words(monkeypatch):
    rows = [({"document": "word " * count}, "") for count in (49, 50)]
    monkeypatch.setattr(corpus, "hub_rows", lambda hub, _: {"validation": rows}.get(hub.split, []))
    model = loading.Model("elf", config.resolve({"loss": "flow"}), None, None)
    (reference,) = ProbeContext(Settings(), []).sources(model)
    assert [len(row["text"].split()) for row in reference.rows()] == [50]
    (counted,) = scoring.counted_tokens(model.config, [sample.Sample("Hello world", [7])])
    assert counted == data.BPE().encode(["Hello world"])[0]


@pytest.mark.hub
def test_t5s_text_is_decoded_as_elf_decodes_it():
    pytest.importorskip("transformers")
    t5 = pretrained.T5Tokenizer()
    assert t5.decode(t5.encode(["Yes , it is n't ."])[0]) == "Yes, it isn't."
