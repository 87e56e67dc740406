import math

import numpy as np
import pytest
import torch
from conftest import STORIES

import metrics


def test_counts_on_texts_worked_by_hand():
    assert metrics.seq_rep("a b c d a b c d a") == pytest.approx(2 / 6)
    assert metrics.seq_rep("a a\nb", n=1) == pytest.approx(1 / 3) and metrics.seq_rep("a b") == 0
    assert metrics.entropy([1, 1, 2, 3]) == pytest.approx(1.5 * math.log(2))
    assert metrics.distinct(["a a b b", "a b", ""], 1) == pytest.approx(0.75)
    assert metrics.first_words(" a  b\nc d ", 3) == " a  b\nc"
    assert metrics.compute_to_clean(0.25, 65) == 260
    assert metrics.correlation([1, 2, 3], [1, 1, 1]) is None


def test_a_bootstrap_interval_has_the_textbook_width():
    values = np.random.default_rng(1).normal(size=400)
    low, high = metrics.estimate("x", values)["x_ci"]
    assert high - low == pytest.approx(2 * 1.96 * values.std() / 20, rel=0.1)


def test_a_text_longer_than_the_window_has_every_token_but_the_first_scored():
    totals = metrics.text_nll([list(range(25))], lambda ids: ids[:, 1:].double(), window=8)
    assert totals.tolist() == [[sum(range(25)), 24]]


def test_a_batch_fits_one_window_and_its_padding_is_not_scored():
    shapes = []

    def surprise(ids):
        shapes.append(tuple(ids.shape))
        return ids[:, 1:] + 1.0

    totals = metrics.text_nll([[1, 2], [3] * 7, [4] * 3, [5], [6] * 4, [7, 8]], surprise, window=8)
    assert totals.tolist() == [[3, 1], [24, 6], [10, 2], [0, 0], [21, 3], [9, 1]]
    assert shapes == [(1, 7), (2, 4), (2, 2)]


def test_mauve_of_a_set_with_itself_another_and_too_few():
    features = torch.randn(100, 8)
    assert metrics.mauve(features, features, seeds=2) == pytest.approx((1, 0), abs=0.01)
    assert metrics.mauve(features + 5, features, seeds=2)[0] < 0.1
    with pytest.raises(ValueError, match="needs 20 texts a side"):
        metrics.mauve(features[:1], features)


def test_non_words_and_acceptability():
    assert metrics.non_words(["The psychloginism, of zq house", "green tree", ""]) == (0.25, 0.5)
    judge = lambda sentences: torch.tensor([float("good" in s) for s in sentences])  # noqa: E731
    assert metrics.acceptability(["A good one. A bad one!", "So good", "No"], judge) == 0.5


def test_self_bleu_is_sacrebleus_against_the_other_texts():
    import sacrebleu

    a, b = "the old man went to the town", "the old man came to the sea at last"
    both = (sacrebleu.sentence_bleu(*pair).score for pair in ((a, [b]), (b, [a])))
    assert metrics.self_bleu([a, b]) == pytest.approx(sum(both) / 200)
    assert metrics.self_bleu([a] * 5) == pytest.approx(1)
    assert metrics.self_bleu([story[:300] for story in STORIES[:9]]) < 0.2


def test_one_row_gives_no_interval():
    assert metrics.estimate("x", [3.0]) == {"x": 3.0, "x_ci": None}
