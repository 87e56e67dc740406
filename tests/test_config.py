import runpy
from dataclasses import replace

import pytest
import torch
from conftest import ROOT

import families
import flow_sc
import sample
from support.weights import checkpoint


def resolved(**given):
    given = {"preset": "paper", "loss": "duo"} | given
    return families.of(given).settings(given)


@pytest.mark.parametrize(
    ("flags", "count"),
    [
        ({}, 169_625_681),
        ({"loss": "flow"}, 104_579_940),
        ({"loss": "flow", "size": "M"}, 342_540_036),
        ({"loss": "flow", "size": "L"}, 652_103_332),
    ],
)
def test_paper_presets_have_the_published_sizes(flags, count):
    with torch.device("meta"):
        model = families.of({"loss": "duo"} | flags)(resolved(**flags), checkpoint.Checkpoint({}))
    assert sum(p.numel() for p in model.parameters()) == count


def test_only_duo_has_the_curriculum_and_for_half_of_the_run():
    assert resolved(max_steps=50).curriculum and resolved(max_steps=50).curriculum_steps == 25
    assert not resolved(loss="nelbo").curriculum and not resolved(loss="sedd").curriculum


@pytest.mark.parametrize("name", ["NOISE_SCALE", "TIME_MEAN", "DECODER_NOISE", "GUIDANCE", "CHURN"])
def test_an_edit_to_one_of_the_flows_numbers_reaches_every_preset(name, monkeypatch):
    def settings():
        scope = runpy.run_path(ROOT / "config.py")
        presets = scope["PAPER_FLOW"], scope["TINY_FLOW"], scope["TINY_T5_FLOW"]
        return [
            (vars(scope["FlowConfig"](**p)), vars(scope["FlowSamplerConfig"]())) for p in presets
        ]

    before = settings()
    monkeypatch.setattr(flow_sc, name, getattr(flow_sc, name) + 0.25)
    assert all(old != new for old, new in zip(before, settings()))


def test_a_flag_overrides_the_preset_which_overrides_the_default():
    c = resolved(preset="tiny", width=64, vocab_size=1000)
    assert (c.clip, c.depth, c.width, c.ctr_scale) == (1, 3, 64, 50.257)
    assert resolved(preset="tiny", loss="sedd").ctr_scale == 1


@pytest.mark.parametrize("flag", ["num_samples", "polish", "steps"])
def test_a_count_past_the_limit_is_refused_at_once(flag):
    with pytest.raises(ValueError, match="past the limit: give 1,000,000"):
        sample.main(["--ckpt=demo-tales", f"--{flag}={10**9}"])


def test_the_papers_models_take_the_rows_at_once_that_were_measured():
    assert [resolved(loss=loss).micro_batch for loss in ("duo", "sedd", "flow")] == [64, 64, 32]


def test_the_small_preset_is_the_recipe_of_the_novels_and_of_the_measured_flow():
    shipped = families.load("demo-novels-ctr", "cpu").config
    small = resolved(preset="small", ctr_lambda=0.02)
    assert replace(small, data="", val_data="andersen") == shipped
    assert small.corpus(small.data).hubs[0][:2] == ("wikimedia/wikipedia", "20231101.simple")
    config = resolved(preset="small", loss="flow")
    flow = families.FAMILIES["flow"](config, checkpoint.Checkpoint({}))
    assert sum(p.numel() for p in flow.parameters()) == 15_946_880
