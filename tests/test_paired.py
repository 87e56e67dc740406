from pathlib import Path

import pytest
import torch
from conftest import SMALL_FLOW, fit, golden, golden_model, probed, rows_of, saved, tiny, write
from torch import tensor
from torch.testing import assert_close

import nanodlm
import sample
import train
from families import elf


def test_the_loss_and_the_encoders_mask_match_the_authors():
    g = golden("elf_conditional")["training"]
    g = {key: value if key == "roles" else tensor(value) for key, value in g.items()}

    def encode(tokens, sees):
        assert torch.equal(sees, g["sees"].bool())
        return g["latents"]

    model = tiny("flow", source_column="source", decoder_noise=1.0)
    model.net, model.encoder = golden_model("elf_tiny"), encode
    source, scored = g["source"].bool(), int((~g["source"]).sum()) / len(g["t"])
    noise = [g[key] for key in ("t", "w", "eps", "keep")]
    batch = elf.Noisy(
        g["tokens"], g["text"].bool(), g["roles"], *noise, scored, 1, source, g["dropped"]
    )
    assert_close(model(batch)["loss"], g["loss"], rtol=1e-4, atol=0)


def test_a_flow_learns_from_pairs_and_fails_without_its_source():
    opposite = {"up": "down", "in": "out", "old": "new", "day": "night"}
    write("pairs.jsonl", [{"from": a, "text": b} for a, b in opposite.items()] * 30)
    flags = "--source_column=from --length=4 --width=32 --batch_size=20 --max_steps=300"
    flags += " --eval_size=0"
    fit(f"{SMALL_FLOW} {flags} --out_dir=run", data="pairs.jsonl")
    assert nanodlm.load("run").sample(prompt="old", steps=8)[0].text == "new"
    guided, ignored = probed("task --ckpt=run --sources=pairs.jsonl --steps=8")
    assert (
        guided["n"] == guided["trained_on"] == 120
        and guided["exact"] > 0.9
        and guided["rouge1"] > 90
        and ignored["rouge1"] < 45
    )
    with pytest.raises(ValueError, match="answers questions: give --prompt"):
        sample.main(["--ckpt=run"])
    Path("sources.txt").write_text("up\n\nday\n\n")
    sample.main(["--ckpt=run", "--sources=sources.txt", "--steps=8", "--out=a.jsonl"])
    assert [(r["source"], r["text"]) for r in rows_of("a.jsonl")] == [
        ("up", "down"),
        ("", ""),
        ("day", "night"),
    ]


def test_pairs_take_characters_a_limit_and_the_anti_attractor_penalty():
    write("a.jsonl", [{"from": letter, "text": letter.upper()} for letter in "abcdefghij"])
    flags = "--source_column=from --tokenizer=chars --max_docs=8 --eval_size=0 --max_steps=1"
    fit(f"{SMALL_FLOW} {flags} --out_dir=run", data="a.jsonl")
    torch.save(torch.ones(8), "d.pt")
    flags = "--attractor_weight=7 --direction=d.pt --eval_size=0 --max_steps=1 --out_dir=tuned"
    train.main(["--init_from=run", *flags.split()])
    assert saved("tuned")["config"]["vocab_size"] == 17 and "attractor" in saved("tuned")
