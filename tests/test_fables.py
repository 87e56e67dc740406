import numpy as np
import pytest

import metrics
import nanodlm
from support.text import data, fables
from support.text.corpus import Corpus


def test_the_stories_never_change_and_differ_in_repetition():
    shares = [metrics.seq_rep(story) for story in fables.stories()]
    assert np.mean(shares) == pytest.approx(0.065, abs=0.005) and np.median(shares) < 0.02
    model = nanodlm.load("demo-fables")
    assert data.tokenise(Corpus("fables"), model.tokenizer).digest == model.stored.tokens


def test_the_grammar_judges_each_finished_sentence():
    assert all(all(fables.grammatical(story)) for story in fables.stories(50))
    assert fables.grammatical("But the old dog fell. But the dog old fell. But the") == [
        True,
        False,
    ]
    assert fables.grammatical("The old dog gave the shy cat the key.") == [True]
    assert fables.grammatical("the old dog gave the shy cat the key.") == [False]
