import math

import numpy as np
import pytest
import torch
from torch import tensor

from support.text import rows
from support.text.rows import Rows


def test_framed_rows_are_the_papers_packing_and_an_epoch_sees_each_once():
    packed = Rows(np.arange(21), 6, 99, framed=True, pack=True)
    x, mask = packed.batch(0, 5, seed=0)
    assert sorted(x.tolist()) == [[99, *range(i, i + 4), 99] for i in range(0, 20, 4)]
    assert mask.all() and not torch.equal(x, packed.batch(1, 5, seed=0).x)


@pytest.mark.parametrize("framed", [False, True])
def test_unpacked_rows_keep_to_one_document_and_lose_nothing(framed):
    apart = Rows(np.array([1, 2, 0, 3, 4, 5, 6, 7, 0, 8]), 4 + framed, 0, framed, pack=False)
    texts = [x[mask][framed:].tolist() for x, mask in zip(*apart.read(apart.spread(10)))]
    assert texts == [[1, 2, 0], [3, 4, 5, 6], [7, 0], [8]]


def test_a_trained_passage_is_known_at_any_offset_and_new_text_is_not():
    stream = np.random.default_rng(0).integers(1, 50, 4000)
    known = [rows.extent(stream[:2000], 0)]
    x, _ = Rows(stream[1003:], 16, 0, framed=False, pack=True).unseen(1000, known, "text")
    starts = [i for i in range(1003, 3980, 16) if (x == tensor(stream[i : i + 16])).all(1).any()]
    assert 2000 <= min(starts) <= 2080 and len(starts) > 115


def test_an_interval_has_the_textbook_width_and_one_row_has_none():
    nats, ones = torch.randn(400) + 5, np.ones(400)
    low, high = rows.likelihood(nats, rows.HeldOut(None, None, ones, ones, True))[
        "bits_per_byte_ci"
    ]
    assert high - low == pytest.approx(2 * 1.96 * float(nats.std()) / 20 / math.log(2))
    assert (
        rows.likelihood(nats[:1], rows.HeldOut(None, None, ones[:1], ones[:1], True))[
            "nelbo_ppl_ci"
        ]
        is None
    )


def test_a_rule_of_dashes_hides_no_leak_and_a_template_is_no_leak():
    random = np.random.default_rng(0)
    opening = [*random.integers(1, 50, 40), *[7] * 40]
    records = np.array([[*opening, *random.integers(1, 50, 300), 0] for _ in range(24)])
    known = [rows.extent(records[:20].flatten(), 0)]
    trained, new = (
        Rows(part.flatten(), 64, 0, False, True) for part in (records[:4], records[20:])
    )
    assert len(new.unseen(99, known, "new").x) == len(new)
    with pytest.raises(ValueError, match="no row of text that was not trained on"):
        trained.unseen(99, known, "trained")
