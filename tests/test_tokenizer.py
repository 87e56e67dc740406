from pathlib import Path

import numpy as np
import pytest
from conftest import STORIES, fit, letters

import nanodlm
from support.text import tokenizer
from support.text.tokenizer import BPE

TEXTS = ["Первая сказка, 第二个故事 🙂 and on it goes.", 'She said, "no <|endoftext|> here" twice.']


def test_it_is_gpt2s_and_any_slice_spells_any_text():
    assert BPE().encode(["Hello world!"]) == [[15496, 995, 0]]
    for bpe in map(BPE, (257, 2048, 50_257)):
        for text, ids in zip(TEXTS, bpe.encode(TEXTS)):
            assert max(ids) < bpe.eos and bpe.decode(ids) == text
    assert bpe.decode([0, 50_257, 0]) == "!!"


@pytest.mark.parametrize("size", [257, 2048])
def test_a_fitted_vocabulary_spells_any_text_and_its_own_in_fewer_tokens(size):
    fitted = tokenizer.Fitted(BPE().fitted(np.concatenate(BPE().encode(STORIES[:40])), size))
    assert list(map(fitted.decode, fitted.encode(TEXTS))) == TEXTS and len(fitted.pieces) == size
    ours, sliced = (len(each.encode(STORIES[-1:])[0]) for each in (fitted, BPE(size)))
    assert ours <= sliced * (0.9 if size > 257 else 1)


def test_characters_are_the_true_alphabet_and_travel_with_the_weights():
    Path("a.txt").write_text(letters(2000, "abé"))
    fit("--tokenizer=chars --max_steps=1 --out_dir=run", data="a.txt")
    model = nanodlm.load("run")
    assert model.config.vocab_size == 4 and model.sample(prompt="é", steps=2)[0].text[0] == "é"
    with pytest.raises(ValueError, match="had no 'z', which is in 'abz'"):
        model.nll(["ab", "abz"])
