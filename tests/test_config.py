import pytest
import torch

import families
import sample
from support.weights import checkpoint


def resolved(**given):
    return families.of(given).Settings.resolved({"preset": "paper"} | given)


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
        model = families.of(flags)(resolved(**flags), checkpoint.Checkpoint({}))
    assert sum(p.numel() for p in model.parameters()) == count


def test_the_paper_preset_is_the_papers_recipe():
    c = resolved()
    assert (c.length, c.batch_size, c.max_steps, c.curriculum_steps) == (512, 512, 77_000, 38_500)
    assert (c.lr, c.warmup_steps, c.ctr_scale, c.ctr_gate) == (3e-4, 2500, 1, False)
    assert not resolved(loss="nelbo").curriculum
    assert [resolved(loss="flow", size=size).max_steps for size in "BML"] == [
        95_000,
        76_000,
        57_000,
    ]


def test_a_flag_overrides_the_preset_which_overrides_the_default():
    c = resolved(preset="tiny", width=64, vocab_size=1000)
    assert (c.clip, c.depth, c.width, c.ctr_scale) == (1, 3, 64, 50.257)
    assert resolved(preset="tiny", loss="sedd").ctr_scale == 1


@pytest.mark.parametrize("flag", ["num_samples", "polish", "steps"])
def test_a_count_past_the_limit_is_refused_at_once(flag):
    with pytest.raises(ValueError, match="past the limit: give 1,000,000"):
        sample.main(["--ckpt=demo-tales", f"--{flag}={10**9}"])
