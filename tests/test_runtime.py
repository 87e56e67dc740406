import pytest
import torch
from torch import tensor

from support import runtime


@pytest.mark.parametrize(
    ("capable", "expected"), [(True, "bf16"), (False, "float32")], ids=["bf16 GPU", "older GPU"]
)
def test_a_working_precision_is_chosen(capable, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: capable)
    assert runtime.pick_precision("auto", torch.device("cuda")) == expected
    assert runtime.pick_precision("auto", torch.device("cpu")) == "float32"


def test_a_timing_waits_for_the_device_before_and_after(monkeypatch):
    events = []
    monkeypatch.setattr(torch.accelerator, "synchronize", lambda: events.append("wait"))
    runtime.seconds(lambda: events.append("work"), torch.device("cuda"))
    assert events == ["wait", "work", "wait"]


@pytest.fixture
def card(monkeypatch):
    limits = []
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "GTX 1080")
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (2, 8))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda: 4)
    monkeypatch.setattr(torch.cuda, "set_per_process_memory_fraction", limits.append)
    return limits


def test_a_card_is_held_to_its_free_memory_so_that_it_cannot_spill(card, monkeypatch):
    monkeypatch.setattr(torch, "ones", lambda *_, **__: tensor(1))
    runtime.claim_card(0)
    assert card == [0.75]


def test_a_card_older_than_the_wheel_is_named(card, monkeypatch):
    def no_kernel(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available\nand much more")

    monkeypatch.setattr(torch, "ones", no_kernel)
    with pytest.raises(ValueError, match="cannot use GTX 1080 .*no kernel image.*--device=cpu"):
        runtime.claim_card(0)
