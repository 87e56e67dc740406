from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import SMALL_FLOW, fit, golden, golden_model, probed, rows_of, saved, tiny, write
from torch import tensor
from torch.testing import assert_close

import nanodlm
import sample
import train
from families import elf, paired


def test_the_loss_and_the_encoders_mask_match_the_authors():
    g = golden("elf_conditional")["training"]
    g = {key: value if key == "roles" else tensor(value) for key, value in g.items()}

    def encode(tokens, sees):
        assert torch.equal(sees, g["sees"].bool())
        return g["latents"]

    model = tiny("flow", source_column="source", decoder_noise=1.0)
    model.net, model.encode = golden_model("elf_tiny"), encode
    parts, scored = g["source"].long() + g["text"].long(), int((~g["source"]).sum()) / len(g["t"])
    noise = [g[key] for key in ("t", "w", "eps", "keep")]
    batch = elf.Noisy(g["tokens"], parts, g["roles"], *noise, scored, 1, g["dropped"])
    assert_close(model(batch)["loss"], g["loss"], rtol=1e-4, atol=0)


def test_pairs_are_cut_padded_and_never_split():
    c = paired.PairsConfig(length=5, source_length=2)
    pairs = paired.Pairs(np.array([1, 2, 3, 0, 4, 0, 5, 0, 6, 7, 8, 9, 9, 0]), c, 0)
    tokens, parts = pairs.read(pairs.starts)
    assert (
        tokens.tolist() == [[1, 2, 4, 0, 0], [5, 6, 7, 8, 9]] and "2 pairs are cut" in pairs.note()
    )
    assert parts.tolist() == [[2, 2, 1, 1, 0], [2, 1, 1, 1, 1]]


def test_a_flow_learns_from_pairs_and_fails_without_its_source():
    opposite = {"up": "down", "in": "out", "old": "new", "day": "night"}
    write("pairs.jsonl", [{"from": a, "text": b} for a, b in opposite.items()] * 30)
    flags = "--source_column=from --length=4 --width=32 --batch_size=20 --max_steps=300"
    fit(f"{SMALL_FLOW} {flags} --out_dir=run", data="pairs.jsonl")
    assert nanodlm.load("run").sample(prompt="old", steps=8)[0].text == "new"
    guided, ignored = probed("task --ckpt=run --sources=pairs.jsonl --source_column=from --steps=8")
    assert guided["n"] == 120 and guided["rouge1"] > 90 and ignored["rouge1"] < 45
    with pytest.raises(ValueError, match="conditional: give --sources"):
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
