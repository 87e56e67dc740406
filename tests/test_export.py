import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from conftest import FORMATS, fit, saved, write_stories

import export
import nanodlm
import train
from harness import prepare
from support import hub


@pytest.mark.parametrize("name", ["duo", "flow"])
def test_a_folder_and_a_file_give_the_same_samples(runs, name):
    steered = {"ace_lambda": 2, "direction_samples": 6} if name == "flow" else {}
    for out in "hf/", "one.pt":
        export.main(
            [f"--ckpt={runs[name]}", f"--out={out}", *["--direction_samples=6"] * bool(steered)]
        )
    shutil.rmtree("out", ignore_errors=True)
    folder, file = (nanodlm.load(out).sample(steps=4, **steered) for out in ("hf", "one.pt"))
    assert [s[:2] for s in folder] == [s[:2] for s in file] and not Path("out").exists()
    assert Path("one.pt").stat().st_size < Path(runs[name], "ckpt.pt").stat().st_size / 3
    fit("--init_from=hf --max_steps=1 --out_dir=tuned")
    assert saved("tuned")["vocabulary"] == saved(runs[name])["vocabulary"]


def test_a_folder_opens_with_safetensors_and_json_and_its_card_has_the_bound(runs):
    from safetensors.numpy import load_file

    export.main([f"--ckpt={runs['duo']}", "--out=hf"])
    weights, about = (
        load_file("hf/model.safetensors"),
        json.loads(Path("hf/config.json").read_text()),
    )
    pieces = json.loads(Path("hf/tokens.json").read_text())
    assert weights["embedding"].shape == (len(pieces), about["width"]) and " the" in pieces
    card = Path("hf/README.md").read_text()
    bits = float(re.search(r"([\d.]+) bits per byte", card)[1])
    whole = nanodlm.load(runs["duo"])
    whole.config.eval_size = 128
    rows = prepare.run_rows(whole)[2]
    assert bits == pytest.approx(whole.evaluate(rows, 0, draws=4)["bits_per_byte"], abs=0.005)
    assert f"on {len(rows.x)} held-out rows" in card
    assert "nanodlm.load('hf')" in card
    assert not any(
        str(Path(runs["duo"]).parent).encode() in f.read_bytes() for f in Path("hf").iterdir()
    )


def test_a_folder_is_taken_by_its_hub_id(runs, monkeypatch):
    export.main([f"--ckpt={runs['duo']}", "--out=hf"])
    monkeypatch.setattr(hub, "download", lambda name, *_: Path({"some/model": "hf"}[name]))
    assert nanodlm.load("some/model").sample(steps=2) == nanodlm.load("hf").sample(steps=2)


@pytest.mark.parametrize("out", ["x.safetensors", "mine", "mine/notes.txt", ""])
def test_nothing_of_the_users_is_replaced(runs, out):
    Path("mine").mkdir()
    Path("mine/notes.txt").write_text("mine")
    with pytest.raises(ValueError, match="a new .pt file, or a new or empty folder"):
        export.main([f"--ckpt={runs['duo']}", f"--out={out}"])


def test_a_users_corpus_is_never_taken_for_ours_of_the_same_name():
    Path("data/andersen").mkdir(parents=True)
    write_stories("data/andersen/a.jsonl")
    fit("--max_steps=1 --out_dir=run", data="data/andersen")
    export.main(["--ckpt=run", "--out=shared.pt"])
    with pytest.raises(ValueError, match="no file or folder './andersen'"):
        train.main(["--init_from=shared.pt", "--max_steps=1"])


def test_an_export_of_an_older_run_holds_no_path():
    content = torch.load(FORMATS / "3/ar.pt")
    content["config"] |= {"data": "/private/a.txt", "out_dir": "/private/run"}
    torch.save(content, "old.pt")
    export.main(["--ckpt=old.pt", "--out=hf"])
    assert not any(b"private" in file.read_bytes() for file in Path("hf").iterdir())
