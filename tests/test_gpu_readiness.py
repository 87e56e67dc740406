"""What can be proved about the CUDA path without a card.

The meta device stands in for one. It holds no numbers, so reading one back is an error there, as is
mixing its tensors with the CPU's.
"""

import os
import subprocess
import sys
from collections import deque
from pathlib import Path

import pytest
import torch
from conftest import ROOT
from torch.overrides import TorchFunctionMode

import ace
import config
import sample
import train
import usdm
from nanodlm import data, latents, loading, optim, pretrained, run_setup, runtime, sampler

META = torch.device("meta")


class MetaGenerator(torch.Generator):
    device = META


class Watch(TorchFunctionMode):
    """Counts the calls that would reach the card, and refuses a generator from another device."""

    calls = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        generator = (kwargs := dict(kwargs or {})).get("generator")
        if isinstance(generator, MetaGenerator):
            del kwargs["generator"]
        result = func(*args, **kwargs)
        if isinstance(result, torch.Tensor):
            self.calls += result.is_meta
            assert (generator or result).device == result.device, func
        return result


@pytest.fixture
def on_card(monkeypatch):
    real = runtime.seeded

    def seeded(*key, device="cpu"):
        return MetaGenerator() if device == META else real(*key)

    monkeypatch.setattr(runtime, "seeded", seeded)
    monkeypatch.setattr(runtime, "autocast", lambda *_: torch.autocast("cpu", enabled=False))
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda *_: False)

    def model(**flags):
        c = config.resolve({"preset": "paper", "depth": 1, "compile": False} | flags)
        with META:
            return loading.Model("meta", c, loading.build(c), data.BPE(257))

    return model


@pytest.mark.parametrize("step", [0, 10**6], ids=["curriculum", "after it"])
@pytest.mark.parametrize(
    "flags",
    [
        {"ctr_lambda": 0.02},
        {"loss": "sedd", "ctr_lambda": 0.02},
        *({"loss": loss} for loss in ("flow", "masked", "ar")),
    ],
    ids=["duo", "sedd", "flow", "masked", "ar"],
)
def test_a_training_step_stays_on_the_card_and_reads_nothing_back(on_card, flags, step):
    model = on_card(batch_size=5, micro_batch=3, **flags)
    c, net, table = model.config, model.net, torch.empty(32_100, 512, device=META)
    encode, d = lambda ids, _: latents.encode(table, ids), table[0]
    objective = model.family.objective(net, c, token_loss=train.token_loss, encoder=encode, d=d)
    tokens = torch.zeros(5, c.length).long()
    with Watch():
        loss = train.accumulate(c, objective, objective, (tokens, tokens == 0), step)
        norm = torch.nn.utils.clip_grad_norm_(net.parameters(), c.clip)
        optim.step(optim.optimisers(net, c.lr, c.muon_lr)[1:], 1)  # Muon; fused AdamW needs numbers
        optim.update_average(net, net, 1, c.ema_decay)
    assert loss.is_meta and norm.is_meta


@pytest.mark.parametrize("loss", ["duo", "flow"])
def test_a_sampling_step_reads_nothing_back_and_its_calls_hardly_grow_with_the_batch(
    on_card, loss, monkeypatch
):
    """Counted from step 20: before that, most tokens can move, and they take several chunks."""
    monkeypatch.setattr(usdm, "CHUNK", 8 * usdm.CHUNK)  # as on CUDA
    model, calls = on_card(loss=loss), []
    model.net.eval()
    hook = ace.steer(torch.empty(512, device=META), 2)
    for size in 1, 16:
        s = sample.Sampler(steps=64 if loss == "flow" else 512)
        with Watch() as watch:
            states = sampler.states(model, s, range(size), hook)
            deque(zip(range(20), states))
            before = watch.calls
            deque(zip(range(16), states))
        calls.append(watch.calls - before)
    assert calls[1] < 1.05 * calls[0]


def test_t5_reads_nothing_back(monkeypatch):
    transformers = pytest.importorskip("transformers")
    with META:
        t5 = transformers.T5EncoderModel(transformers.T5Config(num_layers=1)).eval()
        tokens = torch.zeros(2, 8).long()
    monkeypatch.setattr(pretrained, "network", lambda *_: t5)
    assert pretrained.t5_encoder(META)(tokens, tokens == 0).shape == (2, 8, 512)


@pytest.mark.parametrize(("loss", "flags"), [("duo", {"greedy_steps": 6}), ("flow", {})])
def test_a_compiled_sampler_has_one_graph_and_the_same_samples(runs, loss, flags, monkeypatch):
    graphs, real = [], torch.compile

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    torch._dynamo.reset()
    monkeypatch.setattr(torch, "compile", lambda f, **options: real(f, backend=backend, **options))
    flags = flags | {"num_samples": 5, "batch_size": 3, "steps": 8}  # the last batch is short
    plain, compiled = (loading.load(runs[loss]).sample(**flags, compile=c) for c in (False, True))
    assert [s.tokens for s in plain] == [s.tokens for s in compiled] and len(graphs) == 1


@pytest.mark.parametrize("flags", [{}, {"loss": "flow"}, {"loss": "flow", "size": "M"}])
def test_the_default_micro_batch_shrinks_with_the_card(flags):
    c = config.resolve({"preset": "paper"} | flags)
    small, large = (run_setup.fitting_micro_batch(c, size * 2**30) for size in (8, 80))
    assert small < large == c.micro_batch


def test_the_share_of_peak_is_six_operations_a_weight_and_attention():
    c = config.resolve({"preset": "paper"})
    weights = 12 * 12 * 768**2 + 768 * 50_257
    expected = 500_000 * (6 * weights + 12 * 12 * 768 * 512) / 989e12
    assert run_setup.share_of_peak(c, 500_000, "NVIDIA H100 80GB HBM3") == pytest.approx(expected)
    assert run_setup.share_of_peak(c, 500_000, "an unknown card") is None
    for other in "NVIDIA RTX A1000", "NVIDIA GeForce RTX 4090 Laptop GPU":
        assert run_setup.share_of_peak(c, 500_000, other) is None
    nvl = run_setup.share_of_peak(c, 500_000, "NVIDIA H100 NVL")
    assert nvl == pytest.approx(expected * 989 / 835)


def test_an_interrupted_preparation_goes_on_where_it_stopped(monkeypatch):
    monkeypatch.setattr(data, "GROUP", 200)
    monkeypatch.setattr(data, "PIECE", 60)
    monkeypatch.setattr(data, "NOTE_EVERY", 0)
    monkeypatch.setattr(data, "THREADS", 2)
    texts = [[f"Document {i}. " * (1 + i % 9)] for i in range(50)]
    bpe, seen = data.BPE(300), []
    whole = data.prepare(texts, "whole", bpe, held_out_docs=20)

    def interrupted():
        yield from texts[:40]  # the last dozen or so are still with the threads
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        data.prepare(interrupted(), "key", bpe, held_out_docs=20)
    encode = bpe.encode
    monkeypatch.setattr(bpe, "encode", lambda group: seen.extend(group) or encode(group))
    again = data.prepare(texts, "key", bpe, held_out_docs=20)
    assert again.stream.tolist() == whole.stream.tolist() and again[1:] == whole[1:]
    assert not any("Document 20." in text for text in seen)
    assert {path.suffix for path in Path("out/cache").iterdir()} <= {".bin", ".json", ".lock"}


@pytest.mark.slow
def test_the_gpu_check_runs_through_on_a_cpu():
    env = os.environ | {"PYTHON": sys.executable}
    subprocess.run(["bash", ROOT / "runs/gpu_check.sh", "tiny"], env=env, check=True)
    report = Path("out/gpu_check/report.txt").read_text()
    assert report.count(": ok") == 7 and "tokens/s" in report and "ancestral step" in report
