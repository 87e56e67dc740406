import math
import shutil
from pathlib import Path

import pytest
import torch
from conftest import FORMATS, probed, rows_of, saved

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


@pytest.mark.parametrize(
    "name", ["duo", "flow", "2/duo", "2/flow", "3/duo", "3/masked", "3/ar", "4/duo", "4/flow"]
)
def test_a_stored_file_gives_the_samples_stored_beside_it(name):
    stem = FORMATS / name
    flags = [] if name[0] in "34" else ["--steps=4"]
    flags += [f"--direction={stem.parent}/direction.pt", "--ace_lambda=2"] * (
        name in ("flow", "2/flow")
    )
    flags += ["--greedy_steps=0"] * (name == "3/duo")
    sample.main(
        [
            f"--ckpt={stem if name == '4/flow' else f'{stem}.pt'}",
            "--out=a.jsonl",
            "--device=cpu",
            *flags,
        ]
    )
    assert [row["tokens"] for row in rows_of("a.jsonl")] == [
        row["tokens"] for row in rows_of(f"{stem}.jsonl")
    ]
    assert probed(f"score --texts={stem}.jsonl --scorer=none")[0]["n"] == 4


def test_format_4_resumes():
    Path("run").mkdir()
    shutil.copy(FORMATS / "4/duo.pt", "run/ckpt.pt")
    train.main(["--resume", "--out_dir=run", "--max_steps=4", f"--data={FORMATS}/text.txt"])
    assert [row["step"] for row in rows_of("run/log.jsonl")] == [3, 4]
