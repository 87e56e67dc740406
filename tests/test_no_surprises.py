"""Rows stay aligned, prompts are kept, the library is the command, and no flag is idle unsaid."""

import json
from dataclasses import fields
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import GOLDEN, SMALL_FLOW, fit, rows_of, saved, small

import config
import metrics
import nanodlm
import probe
import sample
import train
from nanodlm import checkpoint, cli, data, jsonl, loading, run_setup, sampler
from nanodlm.chunked_head import HeadLoss
from nanodlm.corpus import Corpus
from probes import conditioned, context, tail


@pytest.fixture(autouse=True)
def no_figures(monkeypatch):
    monkeypatch.setattr(probe.figures, "save", lambda *_: None)


def write(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def texts(source):
    return [row["text"] for row in Corpus(source).rows()]


def score(*flags):
    probe.main(["score", "--scorer=none", "--out_dir=.", *flags])
    return rows_of("score.jsonl")


@pytest.fixture(scope="module")
def others(tmp_path_factory):
    """A barely trained run of each family that `runs` lacks."""
    folder = tmp_path_factory.mktemp("others")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        write("pairs.jsonl", [{"source": f"a {i}", "text": f"b c {i}"} for i in range(99)])
        fit(
            f"{SMALL_FLOW} --source_column=source --max_steps=30 --out_dir=pairs",
            data="pairs.jsonl",
        )
        for loss in "masked", "ar":
            fit(f"--loss={loss} --max_steps=30 --out_dir={loss}")
    return {name: str(folder / name) for name in ("pairs", "masked", "ar")}


# Rows


def test_a_blank_source_keeps_its_row_and_a_long_one_is_noted(others, capsys):
    Path("a.txt").write_text("a 1\n\n" + "a 3 " * 9 + "\n\n\n")
    sample.main([f"--ckpt={others['pairs']}", "--sources=a.txt", "--steps=2", "--out=o.jsonl"])
    rows = rows_of("o.jsonl")
    assert [row["source"][:3] for row in rows] == ["a 1", "", "a 3"] and rows[1]["text"] == ""
    assert "source 3 is cut to its first 8 tokens" in capsys.readouterr().err


@pytest.mark.parametrize("text", ["one two three {}", "раз два три {}", "从前有一个{}"])
def test_the_task_pairs_each_output_with_its_own_reference_in_any_script(others, text, capsys):
    pytest.importorskip("rouge_score")
    rows = [{"source": str(i), "text": text.format(i)} for i in range(6)]
    write("a.jsonl", [{"source": "7 7", "text": ""}, {"source": "", "text": "x"}, *rows])
    s, model = context.Settings(sources="a.jsonl"), loading.load(others["pairs"])
    lab = context.ProbeContext(s, [model])
    lab.samples = lambda *_, **__: [
        sampler.Sample(text.format(i), []) for i in model.family.sources(s)
    ]
    row = next(conditioned.task(lab))
    assert (row["n"], row["rouge1"], row["rouge2"], round(row["bleu"])) == (6, 100, 100, 100)
    assert "2 of the rows have an empty side" in capsys.readouterr().err


def test_a_tsv_is_read_as_it_was_written_or_refused():
    Path("plain.tsv").write_text('id\ttext\n1\t"Hello," he said.\n2\tb\n')
    assert texts("plain.tsv") == ['"Hello," he said.', "b"]
    Path("excel.tsv").write_text('id\ttext\n1\t"""Hello,"" he\nsaid."\n2\tb\n')
    assert texts("excel.tsv") == ['"Hello," he\nsaid.', "b"]
    Path("either.tsv").write_text('id\ttext\n1\t"a\n2\tb\n3\tc"\n4\td\n')
    with pytest.raises(ValueError, match="4 rows if its quotes are text, and 2 if"):
        texts("either.tsv")


def test_links_are_followed_and_each_file_is_read_once():
    for name in "data/a.txt", "elsewhere/b.txt":
        Path(name).parent.mkdir()
        Path(name).write_text(name * 60)
    for link, target in ("more", "../elsewhere"), ("loop", "."), ("again.txt", "a.txt"):
        Path("data", link).symlink_to(target)
    assert [text[:4] for text in texts("data")] == ["data", "else"]
    with pytest.MonkeyPatch.context() as patch:  # a run of an earlier release still resumes
        patch.setattr(train, "of_run", lambda c: Corpus(c.data, earlier=True))
        Path("a.tsv").write_text('id\ttext\n1\t"a\n2\tb\n3\tc"\n4\td\n')
        fit("--max_steps=1 --out_dir=run --data=data,a.tsv")
    train.main(["--resume", "--out_dir=run", "--max_steps=2"])


def test_score_counts_texts_and_only_texts():
    Path("a.txt").write_text(f"a b c d e\nf\n{data.END}\n" * 30)
    write("b.jsonl", [{"text": "a b c d", "tokens": []}, {"text": "a " * 9, "tokens": [1]}])
    first, second = score("--texts=a.txt", "--texts=b.jsonl", "--n=5")
    assert first["n"] == 30 and (second["skipped"], second["rep_mean"]) == (1, 0.8)
    assert score("--texts=b.jsonl")[0]["entropy"] > 0.5


def test_pairs_name_what_they_lack_and_what_is_cut(capsys):
    write("a.jsonl", [{"source": "a " * 20, "text": "b"}] * 40)
    flags = f"{SMALL_FLOW} --source_column=source --max_steps=1"
    with pytest.raises(ValueError, match="fables has no columns"):
        fit(f"{flags} --data=a.jsonl,fables")
    with pytest.raises(ValueError, match="has no 'from'.*set --source_column"):
        fit(f"{flags} --data=a.jsonl --source_column=from")
    fit(f"{flags} --data=a.jsonl")
    assert "38 of 38 pairs are cut" in capsys.readouterr().err
    assert len(list(Corpus("andersen", "body").rows())) == 198


def test_a_fine_tune_keeps_its_rows_and_dose_and_the_meaning_of_its_outputs(runs):
    fit(f"{SMALL_FLOW} --pack --ace_scale=3 --max_steps=1 --out_dir=run")
    c, _ = run_setup.from_flags({"init_from": "run"})
    assert (c.pack, c.ace_scale) == (True, 3)
    assert run_setup.from_flags({"init_from": runs["duo"], "loss": "nelbo"})[0].loss == "nelbo"
    with pytest.raises(ValueError, match="is a duo model"):
        run_setup.from_flags({"init_from": runs["duo"], "loss": "sedd"})


@pytest.mark.hub
def test_t5_refuses_sources_that_it_loses_beside_targets_that_it_keeps():
    write("a.jsonl", [{"source": "从前有一个5,", "text": "Once upon a time there was. " * 9}] * 40)
    with pytest.raises(ValueError, match="T5 cannot spell"):
        fit("--loss=flow --encoder=t5 --source_column=source", data="a.jsonl")


# Prompts and scripts


def test_a_prompt_is_read_as_training_text_is_and_printed_whole(capsys):
    model = nanodlm.load("demo-tales")

    def given(prompt):
        return [
            t for t in sampler.template(model, sampler.Sampler(prompt=prompt)).tolist() if t >= 0
        ]

    assert given("a\r\nb") == given("a\nb")
    assert given(f"a{data.END}b") == given("a") + given("b")
    assert (
        model.tokenizer.decode(given("if x:\n    <gap:2>\n    return")[1:])
        == "if x:\n    \n    return"
    )
    sample.main(["--ckpt=demo-tales", "--prompt=   x", "--steps=1", "--num_samples=1"])
    said = capsys.readouterr()
    assert said.out.startswith("   x") and "1 sample;" in said.err


def test_the_probes_greedy_steps_keep_the_prompt(runs):
    model, s = loading.load(runs["duo"]), context.Settings(prompt="zq zq", num_samples=2, steps=2)
    states, wanted = (
        tail.tail_states(context.ProbeContext(s, []), model, 3, 0),
        sampler.template(model, s),
    )
    assert (states == wanted)[..., wanted >= 0].all() and (states[0] != states[-1]).any()


def test_text_without_spaces_is_measured_by_character_and_no_english_dictionary_judges_it():
    text = "one two three four " + "从前有一个小女孩。" * 12
    assert metrics.seq_rep(text) > 0.8 and not metrics.is_clean(text)
    assert metrics.first_words("从前有 a b", 2) == "从前"
    assert metrics.non_words(["Первая сказка"]) == (None, None)


# The library


def test_the_library_checks_its_keywords_as_the_command_does(runs):
    model = nanodlm.load(Path(runs["duo"]))
    assert model.sample(seed=np.int64(3)) == model.sample(seed=3) == model.sample(seed=3.0)
    for flags in {"num_samples": np.int64(0)}, {"top_p": np.float32(-1)}, {"precision": "bfloat16"}:
        with pytest.raises(ValueError, match=f"--{min(flags)}="):
            model.sample(**flags)
    with pytest.raises(ValueError, match="give auto or bf16 or float32"):
        nanodlm.load(runs["duo"], precision="bfloat16")
    assert model.sample(top_p=1e-300, steps=2)
    assert [s.text[:2] for s in model.sample(prompt=["He", "It", "So"])] == ["He", "It", "So"]
    model.net.head.bias[7] = 1e4
    assert set(model.sample(device="cpu", precision="float32", greedy_steps=1)[0].tokens) == {7}


def test_another_direction_does_not_evict_the_shipped_one():
    model, flags = nanodlm.load("demo-fables"), {"ace_lambda": 2, "steps": 4, "num_samples": 1}
    before = model.sample(**flags)[0].tokens
    model.sample(**flags, direction_samples=3)
    assert model.stored["direction"]["samples"] == 400 and model.sample(**flags)[0].tokens == before


def test_a_head_needs_no_bias():
    head, features = torch.nn.Linear(4, 5, bias=False), torch.randn(3, 4)
    total = HeadLoss(head, lambda logits: logits.square().sum(-1))(features)
    total.backward()
    torch.testing.assert_close(head.weight.grad, 2 * head(features).T @ features)


# Flags. Those that only choose a speed, or where things go, have tests of their own.

OTHER_VALUE = {
    **{"prompt": "He", "repair": "He is", "direction": "d.pt", "sources": "a.txt", "seed": 1},
    **{"temperature": 0.3, "top_p": 0.3, "damage": 0.9, "guidance": 1.5, "churn": 0.5, "cfg": 9},
    **{"ace_lambda": 30, "ace_scale": 3, "noise_scale": 3, "steps": 5, "greedy_steps": 1},
    **{"source_column": "text", "direction_samples": 3, "compare": False, "show": True},
    **{"data": "andersen --max_docs=1", "val_data": "a.txt", "text_column": "body", "max_docs": 5},
    **{"preset": "paper", "loss": "nelbo", "length": 12, "vocab_size": 280, "tokenizer": "bytes"},
    **{"width": 8, "heads": 1, "size": "M", "encoder": "none", "time_mean": 1, "clip": 1e-9},
    **{"source_length": 1, "dropout": 0.5, "ema_decay": 0.01, "beta2": 0.1, "lr_decay": 1},
    **{"max_steps": 4, "eval_every": 1, "eval_size": 1, "batch_size": 6, "warmup_steps": 9},
}
ELSEWHERE = {"ckpt", "out", "gif", "scorer", "device", "precision", "compile", "out_dir", "resume"}
ELSEWHERE |= {
    "init_from",
    "micro_batch",
    "save_every",
    "tensorboard",
    "flush_denormals",
    "cpu_bf16",
}


def idle_flags(settings, run, usual, capsys, skip=()):
    """The flags that change nothing in `run(flags)`, and are neither refused nor named."""
    plain, idle = run([]), []
    for name in sorted({f.name for f in fields(settings)} - ELSEWHERE - set(skip)):
        now = getattr(usual, name)
        value = (
            OTHER_VALUE[name]
            if name in OTHER_VALUE
            else not now
            if now in (True, False) and isinstance(now, bool)
            else now + 2
        )
        capsys.readouterr()
        try:
            same = (
                run(f"--{name}={value}".split() if name == "data" else [f"--{name}={value}"])
                == plain
            )
        except ValueError as error:
            assert cli.refusal(error)
            continue
        idle += [name] * (same and f"--{name} has no effect" not in capsys.readouterr().err)
    return idle


@pytest.mark.parametrize("name", ["duo", "sedd", "flow", "pairs", "masked", "ar"])
def test_every_flag_of_sample_py_acts_or_is_named(runs, others, name, capsys, monkeypatch):
    Path("a.txt").write_text("a 5\n")
    torch.save(torch.ones(8), "d.pt")
    line = [f"--ckpt={(runs | others)[name]}", "--out=o.jsonl", "--direction_samples=6"]
    line = (
        line[: 2 + (name == "flow")]
        + ["--steps=3"] * (name != "ar")
        + ["--prompt=a 1"] * (name == "pairs")
    )

    def run(flags):
        Path("o.jsonl").unlink(missing_ok=True)
        sample.main(line + flags)
        return rows_of("o.jsonl"), repr(batches[-1])  # which has a flow's feedback

    real, batches = sampler.batch, []
    monkeypatch.setattr(sampler, "batch", lambda *a: batches.append(real(*a)) or batches[-1])
    assert not idle_flags(sample.Settings, run, sample.Settings(), capsys, ["batch_size"])


@pytest.mark.slow
@pytest.mark.parametrize(
    "family",
    [
        "",
        "--loss=sedd",
        SMALL_FLOW,
        f"{SMALL_FLOW} --source_column=source",
        "--loss=masked",
        "--loss=ar",
    ],
)
def test_every_flag_of_train_py_acts_or_is_named(family, capsys):
    write("a.jsonl", [{"source": f"a {i}", "text": f"b c {i} " * 9} for i in range(99)])
    Path("a.txt").write_text("Other words. " * 30)
    folders = map(str, range(999))

    def run(flags):
        train.main(
            [
                *small(f"{family} --max_steps=3", "a.jsonl"),
                *flags,
                f"--out_dir={(out := next(folders))}",
            ]
        )
        log = [{**row, "seconds": 0} for row in rows_of(f"{out}/log.jsonl")]
        return log, checkpoint.digest(saved(out)["ema"]), saved(out)["config"]["ace_scale"]

    run([])
    assert not idle_flags(
        config.Config, run, loading.read("0")[0], capsys, ["loss"]
    )  # duo is nelbo


def test_a_probe_leaves_repair_out_and_says_so(runs, capsys):
    line = f"budgets --ckpt={runs['duo']} --sweep=4 --num_samples=2 --scorer=none --bar=0".split()
    probe.main(line)
    plain = rows_of("out/probes/budgets.jsonl")
    probe.main([*line, "--repair=He is"])
    assert rows_of("out/probes/budgets.jsonl") == plain
    assert "does not use --repair" in capsys.readouterr().err


# The rest


def test_a_run_cannot_resume_to_an_earlier_step():
    fit("--max_steps=3 --out_dir=run")
    with pytest.raises(ValueError, match="is at step 3"):
        train.main(["--resume", "--out_dir=run", "--max_steps=2"])


def test_the_default_is_a_run_that_can_be_sampled_and_is_chosen_without_checksums(
    others, monkeypatch
):
    Path("out").mkdir()
    Path("out/pairs").symlink_to(others["pairs"])
    monkeypatch.setattr("zipfile.ZipFile.testzip", None)
    assert sample.default_checkpoint({"ace_lambda": 2}) == "demo-fables"
    assert sample.default_checkpoint({"cfg": 1, "prompt": "a"}) == "out/pairs"


def test_runs_that_differ_have_folders_that_differ():
    def folder(**flags):
        return run_setup.from_flags({"device": "cpu"} | flags)[0].out_dir

    assert folder(loss="flow", encoder="t5") != folder(loss="flow", encoder="t5", channels=32)
    assert folder(seed=0, ctr_lambda=0.0) == folder() == "out/tiny-duo"


def test_two_commands_cannot_write_one_file(runs):
    with jsonl.new_file("a.jsonl"), pytest.raises(ValueError, match="another command is writing"):
        sample.main([f"--ckpt={runs['duo']}", "--out=a.jsonl"])


def test_the_run_ends_with_its_result_and_the_command_that_it_is_to_be_compared_with(capsys):
    fit("--ctr_lambda=0.02 --max_steps=2")
    *_, sampling, comparing = (said := capsys.readouterr().err).splitlines()
    assert "bits per byte (95%" in said and "of clean tokens when 20% are corrupted" in said
    sample.main(sampling.partition("sample.py")[2].split())
    train.main(comparing.partition("train.py")[2].split())
    one, other = (json.loads(p.read_text()) for p in Path("out").glob("*/config.json"))
    assert {key for key in one if one[key] != other[key]} == {"ctr_lambda", "out_dir"}


def test_a_record_longer_than_a_row_loses_no_token():
    rows = data.Sequences(np.array([*range(1, 15), 99]), 8, 99, True, "a", False).spread(9)[0]
    assert rows[rows != 99].tolist() == list(range(1, 15)) and len(rows) == 3


def test_a_release_is_fine_tuned_on_packed_rows():
    pytest.importorskip("safetensors")
    for name in "elf", "duo":
        assert run_setup.from_flags({"init_from": str(GOLDEN / f"{name}_tiny.safetensors")})[0].pack
    assert config.Config().pack and not config.Config(loss="flow").pack


def test_the_tiny_batch_divides_among_eight_processes(monkeypatch):
    monkeypatch.setattr(run_setup, "WORLD", 8)
    assert run_setup.from_flags({"preset": "tiny"})[0].batch_size == 16
