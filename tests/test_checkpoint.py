import math
import shutil
from pathlib import Path

import pytest
import torch
from conftest import FORMATS, probed, rows_of, saved

import ace
import nanodlm
import sample
import train
from support.weights import checkpoint


def test_one_flipped_bit_in_the_weights_is_refused_by_name():
    weights = torch.randn(1000)
    checkpoint.save(path := Path("ckpt.pt"), {"weights": weights})
    content = bytearray(path.read_bytes())
    content[content.index(weights.numpy().tobytes()) + 2000] ^= 1
    path.write_bytes(content)
    with pytest.raises(ValueError, match="ckpt.pt is damaged"):
        checkpoint.read(path)


def test_pickled_objects_and_newer_formats_are_refused():
    torch.save({"format": 4, "config": Path("an object")}, "code.pt")
    torch.save({"format": checkpoint.FORMAT + 1}, "new.pt")
    for name, message in ("code.pt", "could run code"), ("new.pt", "from a newer nanoDLM"):
        with pytest.raises(ValueError, match=message):
            nanodlm.load(name)


def test_a_missing_or_ruined_weight_is_named(runs):
    content = saved(runs["duo"])
    content["ema"]["head.bias"][0] = math.nan
    torch.save(content, "nan.pt")
    del content["ema"]["head.bias"]
    torch.save(content, "short.pt")
    for name, message in (
        ("nan.pt", "head.bias .* not finite"),
        ("short.pt", "lacks the weight head.bias"),
    ):
        with pytest.raises(ValueError, match=message):
            nanodlm.load(name)


STORED = {  # each file, and the flags behind the samples beside it
    "duo.pt": "--steps=4",
    "flow.pt": f"--steps=4 --ace_lambda=2 --direction={FORMATS}/direction.pt",
    "2/duo.pt": "--steps=4",
    "2/flow.pt": f"--steps=4 --ace_lambda=2 --direction={FORMATS}/2/direction.pt",
    "3/duo.pt": "--greedy_steps=0",
    "3/masked.pt": "",
    "3/ar.pt": "",
    "4/duo.pt": "",
    "4/flow": "",
    "5/pairs.pt": "--prompt=17+4 --num_samples=4 --temperature=1",
    "5/flow": "--steps=4 --ace_lambda=2 --direction_samples=6",
    "6/tuned.pt": "--steps=4",
    "6/flow": "--steps=4 --ace_lambda=2 --direction_samples=6",
}


@pytest.mark.parametrize("name", STORED)
def test_a_stored_file_gives_the_samples_stored_beside_it(name):
    beside = (FORMATS / name).with_suffix(".jsonl")
    sample.main(
        [f"--ckpt={FORMATS / name}", "--out=a.jsonl", "--device=cpu", *STORED[name].split()]
    )
    assert [row["tokens"] for row in rows_of("a.jsonl")] == [r["tokens"] for r in rows_of(beside)]
    assert probed(f"score --texts={beside} --scorer=none")[0]["n"] == 4


def test_an_older_export_keeps_its_direction_unless_the_pooling_is_edited(monkeypatch):
    model = nanodlm.load(FORMATS / "4/flow")
    kept = model.stored.direction
    s = model.Sampler(direction_samples=kept["samples"])
    assert torch.equal(sample.direction(model, s), kept["d"]) and not Path("out").exists()
    monkeypatch.setattr(ace, "pool", lambda estimates: list(estimates)[0].mean(1))
    assert not torch.equal(sample.direction(nanodlm.load(FORMATS / "4/flow"), s), kept["d"])


@pytest.mark.parametrize("name, text", [("4/duo.pt", "text.txt"), ("6/tuned.pt", "6/more.txt")])
def test_a_stored_run_resumes(name, text):
    Path("run").mkdir()
    shutil.copy(FORMATS / name, "run/ckpt.pt")
    train.main(["--resume", "--out_dir=run", "--max_steps=4", f"--data={FORMATS / text}"])
    assert [row["step"] for row in rows_of("run/log.jsonl")] == [3, 4]


def test_a_stored_run_on_pairs_resumes():
    Path("run").mkdir()
    shutil.copy(FORMATS / "5/pairs.pt", "run/ckpt.pt")
    train.main(["--resume", "--out_dir=run", "--max_steps=4", f"--data={FORMATS}/5/sums.csv"])
    assert "exact" in rows_of("run/log.jsonl")[-1] and saved("run")["answer_length"] == 3
