"""Questions and answers, for every kind of token model."""

import json
import random
import re
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import (
    PAIRS,
    fit,
    json_tokenizer,
    masked_lm_folder,
    probed,
    randomised,
    rows_of,
    saved,
    small,
    tiny,
    write,
    write_sums,
)
from test_train import assert_same_run, model_of
from torch.testing import assert_close

import export
import metrics
import nanodlm
import probe
import sample
import train
from harness import likelihood
from support.text import pairs
from support.text.rows import Layout
from support.text.tokenizer import BPE
from support.text.tokenizer_json import JsonTokenizer

LOSSES = ["duo", "nelbo", "sedd", "masked", "ar"]
LAYOUT = Layout(10, 0, framed=True, pack=False, paired=True, answer_length=3)


def test_a_row_gives_the_question_and_leaves_a_slot_that_tells_nothing_of_the_answer():
    x, mask, given = pairs.laid_out([([1, 2], [3]), ([1, 2], [3, 4])], LAYOUT)
    assert x.tolist() == [[0, 1, 2, 0, 3, 0, 0, 0, 0, 0], [0, 1, 2, 0, 3, 4, 0, 0, 0, 0]]
    assert given.int().tolist() == [[1, 1, 1, 1, 0, 0, 0, 1, 1, 1]] * 2
    assert mask.sum(1).tolist() == [6, 7]


def test_a_flow_cuts_a_source_as_told_and_never_an_answer():
    layout = Layout(5, 0, framed=False, pack=False, paired=True, source_length=2)
    rows = pairs.Pairs(np.array([1, 2, 3, 0, 4, 0, 5, 0, 6, 7, 8, 9, 9, 0]), layout)
    x, _, given = rows.read(rows.starts)
    assert x.tolist() == [[1, 2, 4, 0, 0]] and given.sum() == 2


def random_batch(count=32):
    chance = random.Random(0)

    def some(most):
        return [chance.randrange(1, 300) for _ in range(chance.randint(1, most))]

    return pairs.laid_out([(some(5), some(2)) for _ in range(count)], LAYOUT)


KINDS = [{"loss": loss} for loss in LOSSES] + [{"ctr_lambda": 0.02, "curriculum": True}]


@pytest.mark.parametrize("flags", KINDS, ids=str)
def test_the_question_is_clean_and_only_the_answer_is_scored(flags):
    model, batch, seen = randomised(model_of(**flags)), random_batch(), []

    def keep(module, inputs, features):
        features.retain_grad()
        seen.extend([inputs[0], features])

    model.net.register_forward_hook(keep)
    train.compute_gradients(model, batch, 0)

    shown, features = seen
    shown = shown[..., 0] if shown.ndim == 3 else shown
    width = shown.shape[1]  # a left-to-right model reads one token fewer, and predicts the next
    assert (shown == batch.x[:, :width])[batch.given[:, :width]].all()
    is_scored = features.grad.abs().sum(-1) > 0
    assert is_scored.any() and not is_scored[batch.given[:, -width:]].any()


@pytest.mark.parametrize("flags", [*KINDS, {"loss": "flow", "source_column": "q"}], ids=str)
def test_the_gradient_is_the_same_under_any_micro_batch(flags):
    gradients = []
    for micro_batch in 32, 5:
        model = randomised(model_of(micro_batch=micro_batch, **flags))
        train.compute_gradients(model, random_batch(), 3)
        gradients.append([parameter.grad for parameter in model.parameters()])
    assert_close(*gradients, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("loss", ["duo", "masked"])
def test_the_bound_on_rows_with_slots_of_different_sizes_is_that_of_each_alone(loss):
    model = tiny(loss, length=6).eval()
    x = torch.tensor([[2, 0, 1, 2, 1, 0]])
    few, many = (torch.arange(6) < 5)[None], (torch.arange(6) < 2)[None]
    together = torch.cat([few, many]).repeat(4000, 1)
    nats = likelihood.row_nll(model, x.expand(8000, 6), 1, 0, together)
    for own, given in (nats[0::2], few), (nats[1::2], many):
        alone = likelihood.row_nll(model, x.expand(4000, 6), 1, 1, given.expand(4000, 6))
        assert abs(own.mean() - alone.mean()) < 4 * own.std() / 4000**0.5


@pytest.mark.parametrize("loss", LOSSES)
def test_pairs_train_resume_bit_for_bit_export_and_answer(loss, capsys):
    flags = f"{PAIRS} --loss={loss} --lr_decay=0"
    write_sums("sums.jsonl")
    fit(f"{flags} --max_steps=6 --out_dir=whole", data="sums.jsonl")
    fit(f"{flags} --max_steps=3 --out_dir=run", data="sums.jsonl")
    train.main(["--resume", "--out_dir=run", "--max_steps=6"])
    assert_same_run("whole", "run")
    last = rows_of("run/log.jsonl")[-1]
    assert {"bits_per_byte", "exact"} <= last.keys() and str(eval(last["source"])) == last[
        "reference"
    ]

    export.main(["--ckpt=run", "--out=hf"])
    model = nanodlm.load("hf")
    (answer,) = model.sample(prompt="17+4")
    assert len(answer.tokens) <= 3 and answer.passes <= saved("run")["answer_length"] == 3
    capsys.readouterr()
    sample.main(["--ckpt=hf", "--prompt=17+4"])
    assert capsys.readouterr().out.strip() == answer.text
    assert model.nll(["21"], contexts=["17+4"])[0] > 0
    assert probed("task --ckpt=hf --sources=sums.jsonl --num_samples=5")[0]["n"] == 5


def descending(digits):
    return "".join(sorted(digits, reverse=True))


@pytest.fixture(scope="module")
def sorters(tmp_path_factory):
    """Models that sort three digits, and one whose answers were shuffled."""
    folder = tmp_path_factory.mktemp("pairs")
    questions = [f"{number:03}" for number in random.Random(0).sample(range(1000), 1000)]
    rows = [{"question": question, "answer": descending(question)} for question in questions]
    shuffled = [row | {"answer": other["answer"]} for row, other in zip(rows[100:], rows[:99:-1])]
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        for name, part in ("test", rows[:100]), ("train", rows[100:]), ("shuffled", shuffled):
            write(f"{name}.jsonl", part)
        flags = f"{PAIRS} --width=64 --heads=4 --depth=2 --length=9 --batch_size=32 --max_steps=400"
        flags += " --table_init=False"  # among 11 tokens, that table is mostly rounding error
        for loss in "duo", "masked", "ar":
            fit(f"{flags} --loss={loss} --out_dir={loss}", data="train.jsonl")
        fit(f"{flags} --loss=masked --out_dir=shuffled", data="shuffled.jsonl")
    return folder


def test_every_family_learns_the_task_and_none_can_without_the_question(
    sorters, monkeypatch, capsys
):
    monkeypatch.setitem(sys.modules, "rouge_score.rouge_scorer", None)  # exact needs no extra
    names = ",".join(str(sorters / name) for name in ("duo", "masked", "ar", "shuffled"))
    *learnt, shuffled = probed(f"task --ckpt={names} --sources={sorters}/test.jsonl")
    for row in learnt:
        assert row["exact"] > 0.9 and row["passes"] <= 4 and row["trained_on"] == 0
    assert shuffled["exact_ci"][0] < 0.01 and shuffled["exact"] < 0.05

    # The first wrong answers are shown, each beside its question and its reference.
    shown = re.findall(
        r"shuffled was wrong: '(.*)' got '(.*)', not '(.*)'", capsys.readouterr().err
    )
    assert len(shown) == 5
    assert all(answer != reference == descending(question) for question, answer, reference in shown)


@pytest.mark.parametrize("name", ["task", "budgets", "compare"])
def test_a_question_that_cannot_be_read_counts_as_wrong(sorters, name, capsys):
    questions = "123", "1.3", "456", "1234567"
    rows = [{"question": text, "answer": descending(text)} for text in questions]
    write("odd.jsonl", rows)
    odd = probed(f"{name} --ckpt={sorters}/ar --sources=odd.jsonl")[0]
    assert odd["exact"] == 0.5 and "cannot read 2 of the 4 questions" in capsys.readouterr().err
    write("odd.jsonl", rows[::2])
    assert probed(f"{name} --ckpt={sorters}/ar --sources=odd.jsonl")[0]["passes"] == odd["passes"]

    write("odd.jsonl", rows[1:2])
    with pytest.raises(ValueError, match="had no '.'"):
        probed(f"{name} --ckpt={sorters}/ar --sources=odd.jsonl")


def test_an_export_that_drops_the_columns_names_prints_the_flags_that_score_it(capsys):
    write("own.jsonl", [{"My Sum": f"{n}+1", "It's": str(n + 1)} for n in range(200)])
    columns = ["--source_column=My Sum", "--text_column=It's"]
    tiny_run = "--preset=tiny --tokenizer=chars --length=16 --width=16 --depth=1 --max_steps=1"
    train.main([*tiny_run.split(), *columns, "--data=own.jsonl", "--out_dir=run"])
    export.main(["--ckpt=run", "--out=hf"])
    printed = shlex.split(capsys.readouterr().err.rpartition("give probe.py")[2])
    probe.main(["task", "--ckpt=hf", "--sources=own.jsonl", "--num_samples=3", *printed])
    assert rows_of("out/probes/task.jsonl")[0]["n"] == 3


def test_budgets_takes_families_together_and_counts_the_passes_made(sorters):
    names = ",".join(str(sorters / name) for name in ("duo", "masked", "ar"))
    rows = probed(f"budgets --ckpt={names} --sources={sorters}/test.jsonl --sweep=2,16")
    assert [row["passes"] for row in rows] == pytest.approx([2, 16, 2, 4, 4], abs=0.1)
    assert all(0 <= row["exact"] <= 1 for row in rows)


def test_a_file_of_questions_gets_an_answer_for_each_line_or_row(sorters):
    Path("a.txt").write_text("123\n\n456\n")
    Path("a.csv").write_text("id,Question\n1,123\n2,\n3,456\n")
    for name in "a.txt", "a.csv":
        sample.main([f"--ckpt={sorters}/ar", f"--sources={name}", f"--out={name}.jsonl"])
        answers = [(row["source"], row["text"]) for row in rows_of(f"{name}.jsonl")]
        assert answers == [("123", "321"), ("", ""), ("456", "654")]
    with pytest.raises(ValueError, match="'1234567' leaves no room for an answer"):
        sample.main([f"--ckpt={sorters}/ar", "--prompt=1234567"])


def test_a_question_that_crowds_out_its_answer_is_reported(sorters, capsys):
    sample.main([f"--ckpt={sorters}/ar", "--prompt=123"])
    assert "may be cut" not in capsys.readouterr().err
    sample.main([f"--ckpt={sorters}/ar", "--prompt=12345"])
    assert "may be cut" in capsys.readouterr().err


def test_answers_are_not_written_as_json_into_a_csv(sorters):
    with pytest.raises(ValueError, match="ends in .jsonl"):
        sample.main([f"--ckpt={sorters}/ar", "--prompt=123", "--out=answers.csv"])


@pytest.mark.parametrize("start", ["gpt2", "masked LM"])
def test_pairs_take_any_tokenizer_a_pretrained_start_and_numbers_for_answers(start):
    write("a.jsonl", [{"question": f"twice {n}", "answer": 2 * n} for n in range(60)])
    flags = small(data="a.jsonl")
    if start == "masked LM":
        flags = [f"--init_from={masked_lm_folder('roberta')}", "--data=a.jsonl", "--length=16"]
    train.main([*flags, *PAIRS.split()[:2], "--max_steps=2", "--out_dir=run"])
    assert rows_of("run/log.jsonl")[-1]["reference"].isdigit()


def test_wilsons_interval_has_its_textbook_values():
    assert metrics.proportion("p", 20, 20)["p_ci"] == pytest.approx([0.8389, 1], abs=1e-4)
    assert metrics.proportion("p", 81, 263)["p_ci"] == pytest.approx([0.2553, 0.3662], abs=1e-4)


def test_one_unreadable_question_stops_no_other(sorters, capsys):
    Path("a.txt").write_text("123\n1.3\n456\n")
    sample.main([f"--ckpt={sorters}/ar", "--sources=a.txt", "--out=a.jsonl", "--batch_size=1"])
    answers = [(row["source"], row["text"]) for row in rows_of("a.jsonl")]
    assert answers == [("123", "321"), ("1.3", ""), ("456", "654")]
    assert "cannot read 1 of the 3" in capsys.readouterr().err


def test_references_that_cannot_fit_are_reported_and_the_settings_are_those_used(sorters, capsys):
    write("a.jsonl", [{"question": "123", "answer": answer} for answer in ("321", "32100", "3")])
    probed(f"task --ckpt={sorters}/masked --sources=a.jsonl")
    assert "1 of the 3 references are too long" in capsys.readouterr().err
    used = json.loads(Path("probes/task.settings.json").read_text())
    names = "temperature", "order", "num_samples", "steps", "sources"
    assert [used[name] for name in names] == [0, "confidence", 3, 4, "a.jsonl"]


def test_an_answer_is_learnt_and_scored_with_its_indentation(capsys):
    write("a.jsonl", [{"question": f"f{n}\r\n:", "answer": "  ok"} for n in range(100)])
    fit(f"{PAIRS} --loss=ar --max_steps=60 --out_dir=run", data="a.jsonl")
    assert rows_of("run/log.jsonl")[-1]["exact"] == 1
    sample.main(["--ckpt=run", "--prompt=f7\n:"])
    assert capsys.readouterr().out.startswith("  ok\n")
    (row,) = probed("task --ckpt=run --sources=a.jsonl")
    assert row["exact"] == 1 and row["trained_on"] == 96


def test_exact_match_forgives_only_the_case_that_a_tokenizer_cannot_write():
    uncased = JsonTokenizer(Path(json_tokenizer("bert", ["hans - 3. 14"])).read_text())
    assert pairs.is_exact("hans", "Hans", uncased) and not pairs.is_exact("hans", "Hans", BPE())
    assert not pairs.is_exact("- 3. 14", "-3.14", uncased)
    assert pairs.is_exact("a\n", "a", BPE()) and not pairs.is_exact("a", "  a", BPE())


def test_a_source_takes_its_end_of_text_before_it_is_cut():
    layout = Layout(5, 0, framed=False, pack=False, paired=True, source_length=3, source_eos=True)
    rows = pairs.Pairs(np.array([1, 2, 0, 4, 0, 1, 2, 3, 0, 4, 0, 1, 2, 0, 4, 5, 0]), layout)
    x, _, given = rows.read(rows.starts)
    assert x.tolist() == [[1, 2, 0, 4, 0], [1, 2, 3, 4, 0]] and given.sum(1).tolist() == [3, 3]
