"""LangFlow, Plaid and conditional ELF against their authors' numbers, and through the commands."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from conftest import GOLDEN, SMALL_FLOW, fit, golden, golden_model, rows_of
from torch import tensor
from torch.testing import assert_close

import ace
import conditional
import config
import flow_sc
import probe
import sample
import train
from families import langflow, paired, plaid
from nanodlm import data, latents, loading, optim, pretrained, sampler, training_data

files = pytest.importorskip("safetensors.torch")


@pytest.fixture(autouse=True)
def short_runs(monkeypatch):
    """A direction is estimated at a model's own number of steps."""
    for network in plaid.Plaid, langflow.LangFlow:
        monkeypatch.setattr(network, "STEPS", 4)


def release(name, size=64):
    """The golden weights as their authors ship them, with `size` tokens."""
    weights = files.load_file(GOLDEN / f"{name}_tiny.safetensors")
    for key, value in weights.items():
        if size != 64 and any(
            part in key for part in ("vocab_embed", "t_layer.linear", "matrix", "t_linear.")
        ):
            weights[key] = torch.randn(size, *value.shape[1:]) if len(value) == 64 else value
    Path(name).mkdir()
    if name == "langflow":
        files.save_file(weights, "langflow/model.safetensors")
        Path("langflow/config.json").write_text('{"model_length": 24}')
        return name
    for part in plaid.PARTS:
        own = {k.partition("/")[2]: v for k, v in weights.items() if k.startswith(f"{part}/")}
        torch.save(own, f"plaid/{part}.pt")
    tokenizers = pytest.importorskip("tokenizers")
    bpe = tokenizers.ByteLevelBPETokenizer()
    bpe.train_from_iterator(["the old man"], vocab_size=257, special_tokens=["<end>"])
    bpe.save(f"plaid/{plaid.TOKENIZER}")
    return name


@pytest.mark.parametrize("name", ["langflow", "plaid"])
def test_network_and_sampler_match_the_authors_plain_and_steered(name):
    model, g = loading.load(release(name), "cpu"), golden(f"{name}_tiny")
    x_hat, tokens = model(tensor(g["z"]), tensor(g["p"]), tensor(g["gamma"]))
    assert_close(x_hat, tensor(g["x_hat"]), atol=1e-4, rtol=0)
    assert tokens.tolist() == g["argmax"]
    for case in g["cases"]:
        noise, hook = iter(tensor(case["noise"])), ace.steer(tensor(case["d"]), case["ace_lambda"])
        *_, last = model.net.sample(model, noise.__next__, case["steps"], hook, lambda x: x)
        assert_close(last.z, tensor(case["z_final"]), atol=1e-3, rtol=0)
        assert model(last.z, last.p, last.t)[1].tolist() == case["tokens"]


@pytest.mark.parametrize(("name", "size"), [("langflow", 50_257), ("plaid", 257)])
def test_a_release_is_steered_prompted_and_probed(name, size):
    model = loading.load(release(name, size), "cpu")
    flags = {"num_samples": 1, "steps": 3, "direction_samples": 3}
    assert model.sample(**flags, ace_lambda=5)[0].tokens != model.sample(**flags)[0].tokens
    (text,) = model.sample(**flags, ace_lambda=2, prompt="The old <gap:2> said")
    assert text.text.startswith("The old") and " said" in text.text
    prompted = sample.Sampler(steps=3, prompt="The old")
    *_, last = sampler.states(model, prompted, range(1), lambda x_hat: x_hat)
    assert_close(last.p[0, 1], model.embeddings()[text.tokens[1]])
    line = f"--ckpt={name} --steps=4 --num_samples=2 --direction_samples=3 --bar=0.02 --scorer=none"
    probe.main(["drift", *line.split()])
    assert {row["ace_lambda"] for row in rows_of("out/probes/drift.jsonl")} == {0, 2}
    with pytest.raises(ValueError, match="--churn does not apply"):
        model.sample(churn=0.0)
    with pytest.raises(ValueError, match="not trained"):
        train.main([f"--init_from={name}"])


@pytest.mark.parametrize(
    "name",
    ["steer", "window", "strength", "controls", "directions", "clean", "transfer", "anatomy"],
)
def test_the_steering_probes_run_on_another_kind_of_flow(name, monkeypatch):
    for extra in "sacrebleu", "wordfreq", "sklearn":
        pytest.importorskip(extra)
    model = loading.load(release("plaid", 257), "cpu")
    model.config = replace(model.config, length=24, data="andersen", max_docs=1)
    monkeypatch.setattr(loading, "load", lambda *_: model)
    monkeypatch.setattr("probes.steering.REJECTION_LIMIT", 1)
    monkeypatch.setattr(probe.figures, "save", lambda *_: None)
    probe.main([name, *["--steps=4", "--num_samples=3", "--direction_samples=12", "--scorer=none"]])
    kept = list(Path("out/cache").glob("samples-*.jsonl"))
    assert (
        len({tuple(row["tokens"]) for path in kept for row in rows_of(path)}) > 3 and len(kept) > 2
    )


@pytest.mark.parametrize("case", golden("elf_conditional")["cases"])
def test_conditional_sampling_matches_the_authors(case):
    net, g = golden_model("elf_tiny"), golden("elf_conditional")
    x, source, times = tensor(g["x"]), tensor(g["source"]), tensor(g["times"]).expand(2, -1)
    guided = conditional.guided(net, x, source, case["cfg"])
    hook = ace.steer(tensor(g["d"]), case["ace_lambda"])
    *_, last = flow_sc.sample(guided, tensor(g["z0"]), times, None, 1.0, 0.0, hook)
    z = x.where(source[..., None], last.z)
    assert_close(z, tensor(case["z_final"]), atol=1e-3, rtol=0)
    assert flow_sc.decode(net, net.head, z, 1.0).tolist() == case["tokens"]


def test_the_conditional_loss_and_encoder_mask_match_the_authors():
    g = golden("elf_conditional")["training"]
    g = {key: value if key == "roles" else tensor(value) for key, value in g.items()}

    def encoder(tokens, sees):
        assert torch.equal(sees, g["sees"].bool())
        return g["latents"]

    c = config.resolve({"loss": "flow", "source_column": "source"})
    parts, counts = g["source"].long() + g["text"].long(), (int((~g["source"]).sum()), 4)
    drawn = [g[key] for key in ("t", "w", "eps", "keep", "dropped")]
    loss = train.Flow(golden_model("elf_tiny"), c, encoder, None)
    assert_close(loss(g["roles"], counts, g["tokens"], parts, *drawn), g["loss"], rtol=1e-4, atol=0)


@pytest.mark.parametrize("kind", ["table", pytest.param("t5", marks=pytest.mark.hub)])
def test_no_target_leaks_into_its_source_nor_a_dropped_source_into_its_target(kind):
    table, source = torch.randn(50, 6), (torch.arange(6) < 3).expand(3, 6)
    tokens = tensor([[3, 4, 5, 6, 7, 8], [3, 4, 5, 9, 9, 9], [9, 9, 9, 6, 7, 8]])
    if kind == "t5":
        pytest.importorskip("transformers")
        encode = pretrained.t5_encoder(torch.device("cpu"))
    for drop in False, True:
        sees = conditional.visibility(source, tokens >= 0, tensor([drop] * 3))
        x = encode(tokens, sees) if kind == "t5" else latents.encode(table, tokens, sees)
        assert_close(x[0, :3], x[1, :3])
        assert torch.allclose(x[0, 3:], x[2, 3:], atol=1e-5) == drop


def test_a_flow_learns_from_pairs_and_fails_without_its_source():
    pytest.importorskip("rouge_score")
    opposite = {"up": "down", "in": "out", "old": "new", "day": "night"}
    rows = [{"from": a, "text": b} for a, b in opposite.items()]
    Path("pairs.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows * 30))
    flags = "--source_column=from --length=4 --width=32 --batch_size=20 --max_steps=300"
    fit(f"{SMALL_FLOW} {flags} --out_dir=run", data="pairs.jsonl")
    assert loading.load("run").sample(prompt="old", steps=8)[0].text == "new"
    probe.main(["task", "--ckpt=run", "--sources=pairs.jsonl", "--source_column=from", "--steps=8"])
    guided, ignored = rows_of("out/probes/task.jsonl")
    assert guided["n"] == 120 and guided["rouge1"] > 90 and ignored["rouge1"] < 45
    with pytest.raises(ValueError, match="conditional: give --sources"):
        sample.main(["--ckpt=run"])


def test_pairs_are_cut_padded_and_never_split():
    c = config.resolve({"loss": "flow", "source_column": "s", "length": 5})
    tokens = data.Tokens(tensor([1, 2, 3, 0, 4, 0, 5, 0, 6, 7, 8, 9, 9, 0]).numpy(), 3, "")
    (ids, parts), (held, _) = (paired.Pairs(c, tokens, split).spread(9) for split in (False, True))
    assert (ids.tolist(), parts.tolist()) == ([[1, 2, 4, 0, 0]], [[2, 2, 1, 1, 0]])
    assert held.tolist() == [[5, 6, 7, 8, 9]]


@pytest.mark.parametrize(("task", "lengths"), [("xsum", (1088, 1024)), ("de-en", (128, 64))])
def test_a_conditional_release_is_known_by_its_name(task, lengths):
    Path(folder := f"ELF-B-{task}-torch").mkdir()
    shutil.copy(GOLDEN / "elf_tiny.safetensors", folder)
    c, _ = loading.read(folder)
    assert (c.length, c.source_length) == lengths


def test_a_jax_release_is_refused_for_its_twin():
    with pytest.raises(ValueError, match="JAX.*embedded-language-flows/ELF-M-owt-torch"):
        loading.read("embedded-language-flows/ELF-M-owt")


def test_a_prompt_is_refused_where_latents_mix_tokens(runs):
    with pytest.raises(ValueError, match="--prompt does not apply.*neighbouring tokens"):
        sample.main([f"--ckpt={runs['flow']}", "--prompt=The"])


def test_without_its_warm_up_the_average_keeps_the_release():
    average, net = torch.nn.Linear(1, 1), torch.nn.Linear(1, 1)
    average.weight.data[:], net.weight.data[:] = 1, 0
    for step in range(1, 129):
        optim.update_average(average, net, step, 0.999, warmup=False)
    assert average.weight.item() == pytest.approx(0.88, abs=0.001)


@pytest.mark.parametrize("as_released", [False, True])
def test_the_penalty_pools_over_text_alone_unless_a_stored_run_did_not(as_released):
    flags = {"preset": "tiny", "loss": "flow", "width": 16, "vocab_size": 300}
    c = replace(config.resolve(flags), attractor_weight=1)
    c.pool_padding = config.Config().pool_padding if as_released else c.pool_padding
    tokens, mask = torch.zeros(5, 4).long(), (torch.arange(4) < 2).expand(5, 4)
    x, d, losses = torch.zeros(5, 4, c.channels), torch.eye(c.channels)[0], []
    flow = train.Flow(loading.build(c), c, lambda *_: x, d)
    for in_padding in 0, 8:
        flow.trunk = lambda z, *_: ((x + in_padding * ~mask[..., None])[: len(z)], x)  # noqa: B023
        losses.append(flow(*flow.micro_batches(tokens, mask, 0, 1, 0)[0]).item())
    assert losses[1] - losses[0] == pytest.approx(16 if as_released else 0, abs=1e-4)


def test_the_papers_flows_pack_their_rows_and_train_for_its_epochs():
    sizes = [config.resolve({"loss": "flow", "size": size}) for size in "BML"]
    assert [c.max_steps for c in sizes] == [95_000, 76_000, 57_000]
    tokens = data.Tokens(tensor([5, 1, 6, 7, 1, 8, 1]).numpy(), 7, "")
    ids, mask = training_data.training_rows(replace(sizes[0], length=3), tokens).spread(9)
    assert ids.tolist() == [[5, 1, 6], [7, 1, 8]] and mask.all()
