from pathlib import Path

import pytest
import torch
from conftest import STORIES, release, tiny
from torch.testing import assert_close

import ace
import families
import nanodlm
from probes.lab import FlowLab, Lab
from support import runtime
from support.text import hub_data


@pytest.mark.parametrize("name", ["duo", "flow"])
def test_real_text_has_the_samples_length_and_tokenizer(runs, name):
    lab = Lab(
        "flow" if name == "flow" else "nll", {"ckpt": runs[name], "data": "andersen", "max_docs": 5}
    )
    real = lab.real(lab.models[0])
    assert len(real) == 200 and sorted(len(item.tokens) for item in real)[10:] == [16] * 190
    assert max(max(item.tokens) for item in real) < 300


def test_an_interrupted_probe_does_not_sample_again(runs, monkeypatch):
    lab = FlowLab("flow", {"ckpt": runs["flow"], "num_samples": 6, "steps": 3})
    (model,), made = lab.models, []
    real = model.generate
    monkeypatch.setattr(model, "generate", lambda *args: made.extend(args[1]) or real(*args))
    whole = lab.samples(model)
    (path,) = Path("out/cache").glob("samples-*.jsonl")
    path.write_bytes(path.read_bytes()[:-20])  # killed in the middle of the last line
    assert [s.text for s in lab.samples(model)] == [s.text for s in whole]
    assert made == [0, 1, 2, 3, 4, 5, 5]
    assert not torch.equal(lab.samples(model, guidance=1.0)[0].pooled, whole[0].pooled)


def test_a_probe_steers_as_the_script_does_and_finds_the_same_direction(runs):
    flags = {"num_samples": 2, "steps": 4, "ace_lambda": 20.0, "direction_samples": 16}
    lab = FlowLab("flow", flags | {"ckpt": runs["flow"]})
    (model,) = lab.models
    assert [s.tokens for s in lab.samples(model)] == [
        s.tokens for s in nanodlm.load(runs["flow"]).sample(**flags)
    ]
    assert_close(lab.direction(model), ace.direction(*lab.evidence(model)))


@pytest.mark.parametrize(
    ("preset", "device", "flags", "compiled"),
    [
        ("paper", "cuda", {}, True),
        ("paper", "cuda", {"compile": False}, False),
        ("paper", "cpu", {}, False),
        ("tiny", "cuda", {}, False),
    ],
)
def test_a_card_compiles_a_model_of_the_papers_size(preset, device, flags, compiled, monkeypatch):
    model = tiny("duo", preset=preset)
    monkeypatch.setattr(families, "load", lambda *_: model)
    monkeypatch.setattr(runtime, "pick_device", lambda _: torch.device(device))
    monkeypatch.setattr(runtime, "can_compile", lambda _: True)
    assert Lab("uniform", flags | {"ckpt": "any"}).models[0].compiled == compiled


def test_real_text_beside_a_packed_flow_has_no_padding(monkeypatch):
    articles = [story[:40].strip() for story in STORIES[:20]]
    rows = [({"document": text}, "xsum") for text in articles]
    monkeypatch.setattr(hub_data.DataSet, "rows", lambda self: rows)
    monkeypatch.setattr(hub_data.DataSet, "cleaned", lambda self, text: text)
    lab = Lab("flow", {"ckpt": release("langflow")})
    real = lab.real(lab.models[0])
    assert sorted(item.text for item in real) == sorted(articles)
    assert all(item.tokens.count(50_256) == 1 for item in real)
