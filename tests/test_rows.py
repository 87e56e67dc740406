import math

import numpy as np
import pytest
import torch

from harness import likelihood
from support.text import rows
from support.text.rows import Layout, Rows


def test_framed_rows_are_the_papers_packing_and_an_epoch_sees_each_once():
    packed = Rows(np.arange(21), Layout(6, 99, framed=True, pack=True))
    x, mask, _ = packed.batch(0, 5, seed=0)
    assert sorted(x.tolist()) == [[99, *range(i, i + 4), 99] for i in range(0, 20, 4)]
    assert mask.all() and not torch.equal(x, packed.batch(1, 5, seed=0).x)


@pytest.mark.parametrize("framed", [False, True])
def test_unpacked_rows_keep_to_one_document_and_lose_nothing(framed):
    apart = Rows(
        np.array([1, 2, 0, 3, 4, 5, 6, 7, 0, 8]), Layout(4 + framed, 0, framed, pack=False)
    )
    texts = [x[mask][framed:].tolist() for x, mask in zip(*apart.read(apart.spread(10))[:2])]
    assert texts == [[1, 2, 0], [3, 4, 5, 6], [7, 0], [8]]


def test_an_interval_has_the_textbook_width_and_one_row_has_none():
    def interval(nats):
        ones = np.ones(len(nats))
        held_out = rows.HeldOut(None, None, ones, ones, "yes", [])
        return likelihood.per_token_and_byte(nats, held_out)["bits_per_byte_ci"]

    nats = torch.randn(400) + 5
    low, high = interval(nats)
    assert high - low == pytest.approx(2 * 1.96 * float(nats.std()) / 20 / math.log(2))
    assert interval(nats[:1]) is None
