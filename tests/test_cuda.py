"""What only a card can break. Each test also runs on a CPU, which shows that the test is sound."""

import math

import pytest
from conftest import PAIRS, SMALL_FLOW, fit, probed, rows_of, write_sums

import nanodlm
import train

pytestmark = pytest.mark.parametrize(
    "device",
    [pytest.param("cuda", marks=pytest.mark.cuda), pytest.param("cpu", marks=pytest.mark.slow)],
)
KINDS = {loss: f"--loss={loss}" for loss in ("nelbo", "sedd", "masked", "ar")}
KINDS |= {"duo": "--ctr_lambda=0.02 --curriculum", "flow": SMALL_FLOW}


def fit_on(device, flags, **options):
    fit(f"{flags} --device={device} --precision=auto --max_steps=3 --out_dir=run", **options)


@pytest.mark.parametrize("on_pairs", [False, True], ids=["text", "pairs"])
@pytest.mark.parametrize("loss", KINDS)
def test_a_family_trains_samples_and_resumes_on_the_cpu(loss, on_pairs, device):
    flags = f"{KINDS[loss]} --compile=False"
    if on_pairs:
        fit_on(device, f"{flags} {PAIRS}", data=write_sums("sums.jsonl"))
    else:
        fit_on(device, flags)
    model = nanodlm.load("run", device)
    assert model.device.type == device
    assert len(model.sample(num_samples=2, **{"prompt": "17+4"} if on_pairs else {})) == 2

    train.main(["--resume", "--out_dir=run", "--max_steps=4", "--device=cpu"])
    log = rows_of("run/log.jsonl")
    assert [row["step"] for row in log] == [1, 2, 3, 4] and math.isfinite(log[-1]["val_loss"])


@pytest.mark.parametrize("loss", ["duo", "flow"])
def test_the_papers_preset_trains_and_is_probed_as_a_card_does_by_default(loss, device):
    fit_on(device, f"{KINDS[loss]} --preset=paper" + " --encoder=table" * (loss == "flow"))
    line = "churn" if loss == "duo" else "drift --direction_samples=6"
    assert probed(f"{line} --ckpt=run --device={device} --num_samples=4 --steps=4")


def test_the_demos_are_sampled_and_ace_keeps_its_shipped_direction(device, capsys):
    assert nanodlm.load("demo-tales-ctr", device).sample(prompt="The")[0].text.startswith("The")
    assert nanodlm.load("demo-fables", device).sample(ace_lambda=2)[0].text
    assert "finding ACE's direction" not in capsys.readouterr().err
