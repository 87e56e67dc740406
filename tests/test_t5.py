from pathlib import Path

import pytest
import torch
import transformers
from conftest import SMALL_FLOW, STORIES, fit, noisy_rows, saved, tiny
from torch import tensor
from torch.testing import assert_close

import nanodlm
import train
from support import hub
from support.text import data
from support.text.corpus import Corpus
from support.weights import t5


def test_t5_reads_nothing_back(monkeypatch):
    meta = torch.device("meta")
    with meta:
        network = transformers.T5EncoderModel(transformers.T5Config(num_layers=1)).eval()
        tokens = torch.zeros(2, 8).long()
    monkeypatch.setattr(hub, "network", lambda *_: network)
    assert t5.Latents(None, None, meta)(tokens, tokens == 0).shape == (2, 8, 512)


def test_components_are_the_leading_axes_at_their_own_scale():
    x = torch.randn(50, 40, 3) * tensor([1, 5, 0.1]) + 2
    projection = t5.components(lambda *_: x, x[..., 0], x[..., 0] < 99, 2)
    projected = (x.flatten(0, 1) - projection["mean"]) @ projection["axes"]
    assert_close(projected.std(0), tensor([5.0, 1]), rtol=0.05, atol=0)


def test_a_fitted_t5_refuses_text_that_it_loses_but_allows_one_character_in_a_hundred():
    own = nanodlm.load("demo-fables").tokenizer
    Path("lost.txt").write_text("The old 第二个故事 dog")
    with pytest.raises(ValueError, match="cannot spell .*--encoder=table"):
        data.tokenise(Corpus("lost.txt"), own)
    Path("rare.txt").write_text("第二个故事<|endoftext|>" + "The old dog fell. " * 100)
    assert own.unknown in data.tokenise(Corpus("rare.txt"), own).stream


@pytest.mark.hub
def test_its_tokens_and_text_are_those_of_transformers():
    theirs, ours = hub.pretrained("AutoTokenizer", t5.NAME), t5.T5()
    texts = [story[:2000] for story in STORIES[:9]]
    texts += [
        "It 's here , is n't it ?",
        " a\n\n b\tﬁn  é",
    ]
    for text, ids in zip(texts, ours.encode(texts)):
        assert ids == theirs(text, add_special_tokens=False).input_ids
        options = {"skip_special_tokens": True, "clean_up_tokenization_spaces": True}
        assert ours.decode(ids) == theirs.decode(ids, **options)


@pytest.mark.hub
def test_a_small_flow_encodes_once_and_then_needs_no_t5(monkeypatch):
    fit(f"{SMALL_FLOW} --encoder=t5 --max_steps=2 --out_dir=run")
    monkeypatch.setattr(hub, "network", None)
    train.main(["--resume", "--out_dir=run", "--max_steps=3"])
    assert (
        nanodlm.load("run").sample(steps=2)[0].tokens and saved("run")["config"]["ace_scale"] == 1
    )


def test_t5_gets_a_contiguous_bias_and_packed_rows_give_it_no_mask(monkeypatch):
    network = transformers.T5EncoderModel(transformers.T5Config(num_layers=1)).eval()
    monkeypatch.setattr(hub, "network", lambda *_: network)
    masks = []
    network.register_forward_pre_hook(lambda _, inputs: masks.append(inputs[1]))
    encode, x = t5.Latents(None, None, torch.device("cpu")), torch.randint(3, (5, 4))
    assert encode.t5.encoder.block[0].layer[0].SelfAttention.compute_bias(4, 4).is_contiguous()
    assert_close(encode(x, None), encode(x, x >= 0))
    for pack in True, False:
        model = tiny("flow", pack=pack)
        model.encoder = encode
        model(noisy_rows(model, x))
        assert (masks[-1] is None) == pack
