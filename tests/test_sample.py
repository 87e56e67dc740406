import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from conftest import GOLDEN, ROOT, SMALL_FLOW, fit, golden_model, rows_of, saved
from torch.testing import assert_close

import export
import sample
import train
from families import uniform
from nanodlm import data, loading, pretrained, show
from sample import Sampler


def drawn(*flags):
    Path("drawn.jsonl").unlink(missing_ok=True)
    sample.main([*flags, "--out=drawn.jsonl"])
    return rows_of("drawn.jsonl")


@pytest.mark.parametrize("name", ["duo", "sedd", "flow"])
def test_a_seed_gives_the_same_samples_in_any_batch(runs, name):
    flags = f"--ckpt={runs[name]}", "--num_samples=5", "--steps=8"
    first = drawn(*flags)
    assert first == drawn(*flags, "--batch_size=2") != drawn(*flags, "--seed=1")
    assert len({row["text"] for row in first}) == 5 and set(first[0]) == {"text", "tokens"}


def test_samples_are_written_as_they_finish_and_batches_stay_small(runs, monkeypatch):
    real, written = uniform.states, []

    def states(model, s, indices, hook):
        written.append((len(indices), len(rows_of("drawn.jsonl"))))
        return real(model, s, indices)

    monkeypatch.setattr(uniform, "states", states)
    drawn(f"--ckpt={runs['duo']}", "--num_samples=1000", "--batch_size=400", "--steps=1")
    assert written == [(400, 0), (400, 400), (200, 800)]
    with pytest.raises(ValueError, match="drawn.jsonl exists"):
        sample.main(["--out=drawn.jsonl"])


def test_the_default_is_the_newest_run_of_the_implied_family(runs, capsys):
    assert sample.default_checkpoint({"ace_lambda": 0}) == "demo-fables"
    assert sample.default_checkpoint({}) == "demo-tales-ctr"
    for age, name in enumerate(["sedd", "flow", "duo"]):
        shutil.copytree(runs[name], f"out/{name}")
        os.utime(f"out/{name}/ckpt.pt", (1000 - age, 1000 - age))
    shutil.copytree(runs["flow"], "out/demo/flow")  # as `make demo` leaves it
    assert sample.default_checkpoint({"ace_lambda": 0}) == "out/flow"
    assert sample.default_checkpoint({}) == "out/sedd"
    assert "out/sedd" in capsys.readouterr().err


def test_a_direction_is_estimated_once_for_each_set_of_weights(monkeypatch):
    real, estimates = sample.estimate, []
    monkeypatch.setattr(sample, "estimate", lambda *a: estimates.append(1) or real(*a))
    fit(f"{SMALL_FLOW} --max_steps=20 --out_dir=run")
    flags = "--ckpt=run", "--ace_lambda=20", "--direction_samples=6", "--steps=8"
    steered = drawn(*flags)
    assert drawn(*flags) == steered != drawn(*flags, "--ace_lambda=0") and len(estimates) == 1

    d = torch.load(next(Path("out/cache").glob("direction-*")))["d"]
    for authors in 4 * d, {"d": d}:
        torch.save(authors, "theirs.pt")
        assert drawn(*flags, "--direction=theirs.pt") == steered
    fit(f"{SMALL_FLOW} --max_steps=21 --out_dir=run --resume")
    drawn(*flags)
    assert len(estimates) == 2


def test_an_exported_flow_is_small_and_has_its_direction(runs, capsys):
    export.main([f"--ckpt={runs['flow']}", "--out=small.pt", "--direction_samples=6"])
    assert Path("small.pt").stat().st_size < Path(runs["flow"], "ckpt.pt").stat().st_size / 3
    assert drawn("--ckpt=small.pt", "--ace_lambda=2", "--direction_samples=6")
    assert not list(Path("out").glob("cache/direction-*"))
    assert "no repetition to remove" in capsys.readouterr().err


@pytest.mark.parametrize("repeating, noted", [(66, True), (67, False)])
def test_ace_warns_when_under_a_sixth_of_the_samples_repeat(repeating, noted, capsys):
    model = loading.load("demo-fables")
    assert model.stored["direction"]["samples"] == 400
    model.stored["direction"]["repeating"] = repeating
    sample.announce_ace(model, sample.Settings(ace_lambda=2))
    assert ("no repetition to remove" in capsys.readouterr().err) == noted


def test_a_prompt_with_two_gaps_survives_every_step(runs):
    model = loading.load(runs["duo"])
    s = Sampler(prompt="He <gap:2> in <gap:3> the", steps=8, greedy_steps=3)
    (he, _in, the), eos = model.tokenizer.encode(["He", " in", " the"]), model.tokenizer.eos
    pattern = [eos, *he, None, None, *_in, None, None, None, *the]
    states = list(uniform.states(model, s, range(3)))
    assert len(states) == 9
    for row in torch.cat(states).tolist():
        assert all(want in (None, got) for want, got in zip(pattern, row))
    with pytest.raises(ValueError, match="is 20 tokens and .* has room for 14"):
        drawn(f"--ckpt={runs['duo']}", "--prompt=" + " the" * 20)


def test_repair_starts_from_the_text_and_a_large_bonus_keeps_it(runs):
    flags = f"--ckpt={runs['duo']}", "--repair=in zq the"
    assert [row["text"] for row in drawn(*flags, "--keep_bonus=100")] == ["in zq the"]
    assert drawn(*flags, "--keep_bonus=0")[0]["text"] != "in zq the"


def test_the_bonus_acts_on_greedy_steps_alone(runs):
    flags = f"--ckpt={runs['duo']}", "--keep_bonus=100"
    plain = drawn(flags[0], "--steps=8")
    assert drawn(*flags, "--steps=8") == plain == drawn(*flags, "--steps=11", "--greedy_steps=3")
    assert drawn(flags[0], "--steps=8", "--temperature=0.5") != plain


def test_control_characters_reach_the_file_but_not_the_terminal(runs, capsys):
    rows = drawn(f"--ckpt={runs['duo']}", "--prompt=\x1b[2J\x07\x08", "--show")
    out = capsys.readouterr().out
    assert rows[0]["text"].startswith("\x1b[2J") and out.startswith(r"\x1b[2J\x07\x08")
    assert "\x1b" not in out


def test_repeats_are_marked():
    marked = [text for text, mark in show.repeats("a b c d e a b c d f") if mark]
    assert "".join(marked) == " a b c d"


def test_show_redraws_on_a_terminal_and_saves_a_gif(runs):
    image = pytest.importorskip("PIL.Image")
    ours, theirs = pytest.importorskip("pty", exc_type=ImportError).openpty()
    flags = f"--ckpt={runs['duo']} --show --steps=4 --num_samples=1 --gif=run.gif".split()
    subprocess.run([sys.executable, ROOT / "sample.py", *flags], stdout=theirs, check=True)
    screen = os.read(ours, 2**16).decode()
    assert "step 4 of 4" in screen and "\x1b[7m" in screen
    assert image.open("run.gif").n_frames == 5


class Payload:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def damaged(kind, run):
    content = saved(run)
    if kind == "weight":
        del content["ema"]["head.bias"]
    if kind == "entry":
        del content["ema"]
    content |= {"newer": {"format": 99}, "object": {"step": Payload()}}.get(kind, {})
    torch.save(content, "bad.pt")
    if kind == "short":
        os.truncate("bad.pt", os.path.getsize("bad.pt") // 2)


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        ("weight", "lacks the weight head.bias"),
        ("entry", "has no 'ema'"),
        ("short", "cut short"),
        ("newer", "newer nanoDLM"),
        ("object", "pickled objects"),
    ],
)
def test_a_bad_checkpoint_gives_its_cause_and_no_sample(runs, kind, message, capsys):
    damaged(kind, runs["duo"])
    with pytest.raises(ValueError, match=message):
        sample.main(["--ckpt=bad.pt"])
    assert not capsys.readouterr().out and not Path("ran").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"d": Payload()}, "pickled objects"),
        (torch.ones(5), "8 channels"),
        (torch.zeros(8), "zero or not finite"),
        ({"format": 99, "d": torch.ones(8)}, "newer nanoDLM"),
    ],
)
def test_a_bad_direction_is_refused(runs, content, message):
    torch.save(content, "d.pt")
    with pytest.raises(ValueError, match=message):
        sample.main([f"--ckpt={runs['flow']}", "--ace_lambda=2", "--direction=d.pt"])
    assert not Path("ran").exists()


def test_the_other_familys_checkpoint_is_refused(runs):
    with pytest.raises(ValueError, match="--ace_lambda does not apply to .*uniform-state"):
        sample.main([f"--ckpt={runs['duo']}", "--ace_lambda=0"])
    with pytest.raises(ValueError, match="--greedy_steps does not apply to .*a flow"):
        sample.main([f"--ckpt={runs['flow']}", "--greedy_steps=1"])


def released(name, vocab_size):
    """The golden weights, under the authors' names, with the real vocabulary."""
    weights = pytest.importorskip("safetensors.torch").load_file(GOLDEN / f"{name}.safetensors")
    for key, tensor in weights.items():
        if "embed" in key.replace("embedder", "") or "output_layer.linear" in key:
            weights[key] = torch.randn([vocab_size if n == 64 else n for n in tensor.shape])
    return weights


def test_released_duo_samples_by_hub_id_and_fine_tunes(monkeypatch):
    weights = released("duo_tiny", 50_258)
    weights["backbone.output_layer.linear.bias"][-1] = 1e4  # it says only its padding id
    Path("release").mkdir()
    sys.modules["safetensors.torch"].save_file(weights, "release/model.safetensors")
    Path("release/config.json").write_text(json.dumps({"n_heads": 2, "model_length": 12}))
    monkeypatch.setattr(pretrained, "download", {"s-sahoo/duo": Path("release")}.get)
    rows = drawn("--ckpt=s-sahoo/duo", "--num_samples=1", "--greedy_steps=1")
    assert rows == [{"text": "", "tokens": [50_257] * 12}]
    flags = "--init_from=release --ctr_lambda=0.02 --data=andersen --max_steps=1 --batch_size=2"
    train.main([*flags.split(), "--eval_size=1", "--out_dir=run", "--device=cpu"])
    assert saved("run")["ema"]["embedding"].shape == (50_258, 32)


@pytest.mark.hub
def test_released_elf_loads_its_latest_ema_and_is_steered():
    pytest.importorskip("transformers")
    weights = released("elf_tiny", 32_100)
    raw = {key: torch.zeros_like(tensor) for key, tensor in weights.items()}
    Path("elf").mkdir()
    torch.save({"params": raw, "step": 9}, "elf/checkpoint_9")
    torch.save({"params": raw, "ema_params1": weights, "step": 10}, "elf/checkpoint_10")
    assert_close(loading.load("elf", "cpu").net.merge.weight, golden_model("elf_tiny").merge.weight)
    torch.save(torch.ones(12), "d.pt")
    flags = "--ckpt=elf --ace_lambda=2 --direction=d.pt --steps=2 --num_samples=1"
    assert drawn(*flags.split())[0]["text"]


@pytest.mark.hub
def test_a_flow_trains_on_t5s_latents():
    pytest.importorskip("transformers")
    tokenizer = pretrained.T5Tokenizer()
    ids = torch.tensor(tokenizer.encode(["The old house stood at the end of the </s> street."]))
    assert tokenizer.eos not in ids
    latents = pretrained.t5_encoder(torch.device("cpu"))(ids, ids >= 0)
    assert latents.shape[-1] == 512 and 0.7 < latents.std() < 1.3
    fit("--loss=flow --encoder=t5 --vocab_size=32100 --channels=512 --max_steps=2 --out_dir=run")
    assert saved("run")["ema"]["head.weight"].shape == (32_100, 512)


@pytest.mark.parametrize("size", [257, 2048, 50257])
def test_a_character_of_several_tokens_is_drawn_whole(size):
    bpe, text = data.BPE(size), "A café, 第二个故事 🙂🙂 and on"
    (now,) = bpe.encode([text])
    spans = show.changes(bpe.decode, [*now[:-1], 0], now)
    assert "".join(piece for piece, _ in spans) == text
    assert [mark for _, mark in spans] == [False] * (len(spans) - 1) + [True]


def test_a_closed_pipe_ends_sampling_without_a_complaint(runs):
    line = [sys.executable, str(ROOT / "sample.py"), f"--ckpt={runs['duo']}", "--steps=2"]
    child = subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    child.stdout.close()
    assert "Broken pipe" not in child.stderr.read()
    assert child.wait() == 141
