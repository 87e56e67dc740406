from pathlib import Path

import pytest
import torch
from conftest import FORMATS, data_of, fit, noisy_rows, rows_of, tiny

import ace
import nanodlm
import sample
import train
from harness import validation
from support.weights import checkpoint


def test_the_anti_attractor_penalty_lowers_the_estimate_along_d(runs):
    d, lean = torch.eye(8)[0], []
    checkpoint.save(Path("d.pt"), {"d": d})
    z, t = torch.randn(64, 16, 8), torch.full((64,), 0.2)
    for name, flags in ("plain", ""), ("tuned", "--attractor_weight=50 --direction=d.pt"):
        fit(f"--init_from={runs['flow']} {flags} --max_steps=30 --out_dir={name}")
        lean.append(ace.penalty(nanodlm.load(name).infer(z, 0 * z, t, t + 1, 0 * t)[0], d).mean())
    assert lean[1] < lean[0] / 2


@pytest.mark.parametrize("pool_padding", [False, True])
def test_the_penalty_pools_over_text_alone_unless_told(pool_padding):
    stored = {"attractor": torch.eye(8)[0]}
    model = tiny("flow", stored, channels=8, attractor_weight=1, pool_padding=pool_padding)
    mask, losses = (torch.arange(4) < 2).expand(5, 4), []
    noisy = noisy_rows(model, torch.zeros(5, 4).long(), mask)
    for in_padding in 0, 8:
        x_hat = torch.zeros(5, 4, 8) + in_padding * ~mask[..., None]
        model.net.forward = lambda z, *_, x=x_hat: (x[: len(z)], 0 * x)
        losses.append(model(noisy)["loss"].item())
    assert losses[1] - losses[0] == pytest.approx(16 * pool_padding, abs=1e-3)


def test_the_first_and_last_layers_stay_in_float32():
    model = tiny("flow", channels=8)
    model.precision = "bf16"
    z, t = torch.randn(2, 4, 8), torch.rand(2)
    assert {part.dtype for part in model.infer(z, z, t, t, 0 * t)} == {torch.float32}


def test_a_prompt_is_refused_where_latents_mix_tokens(runs):
    with pytest.raises(ValueError, match="--prompt does not apply"):
        sample.main([f"--ckpt={runs['flow']}", "--prompt=The"])


def test_a_fine_tune_does_not_keep_its_sources_direction():
    flags = f"--data={FORMATS}/text.txt --max_steps=1 --eval_size=0 --out_dir=run"
    train.main([f"--init_from={FORMATS}/4/flow", *flags.split()])
    assert (
        nanodlm.load(FORMATS / "4/flow").stored.direction
        and not nanodlm.load("run").stored.direction
    )


def test_a_loaded_flow_has_the_validation_loss_of_its_log(runs):
    loss = validation.training_loss(nanodlm.load(runs["flow"]), data_of(runs["flow"]).held_out)
    assert loss == pytest.approx(rows_of(f"{runs['flow']}/log.jsonl")[-1]["val_loss"])
