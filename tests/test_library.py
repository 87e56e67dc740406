from itertools import product

import pytest
import torch
from conftest import rows_of, tiny
from torch import tensor

import nanodlm
import sample
import usdm
from harness import likelihood


def test_the_librarys_keywords_are_the_scripts_flags(runs, capsys):
    model = nanodlm.load(runs["duo"])
    written = model.sample(num_samples=2, greedy_steps=1, seed=3, device="cpu", out="library.jsonl")
    assert capsys.readouterr().out == ""
    sample.main(f"--ckpt={runs['duo']} --num_samples=2 --greedy_steps=1 --seed=3 --out=a".split())
    assert [{"text": s.text, "tokens": s.tokens} for s in written] == rows_of("a")
    assert rows_of("library.jsonl") == rows_of("a")
    with pytest.raises(ValueError, match="ace_lambda does not apply"):
        model.sample(ace_lambda=2)
    with pytest.raises(ValueError, match="above 0"):
        model.sample(num_samples=0)


def test_prompts_may_come_from_a_generator(runs):
    written = nanodlm.load(runs["duo"]).sample(prompt=(word for word in ["He", "She"]), steps=2)
    assert [item.text[:size] for item, size in zip(written, (2, 3), strict=True)] == ["He", "She"]


def of_letters(loss):
    """A model of a, b and the end of text."""
    stored = {"vocabulary": {97: "a", 98: "b", -1: ""}}
    return tiny(loss, stored, length=8, tokenizer="chars").eval()


def test_given_a_context_the_autoregressive_figure_is_the_direct_sum():
    model, x = of_letters("ar"), tensor([[2, 0, 1, 1, 0]])
    log_p = model.head(model.infer(x, torch.zeros(1))).log_softmax(-1)[0]
    (nats,) = model.nll(["ba"], contexts=["ab"])
    assert nats == pytest.approx(-float(log_p[2, 1] + log_p[3, 0])) and nats.error == 0


@pytest.mark.parametrize("loss", ["duo", "masked"])
def test_given_a_context_the_bound_is_the_sum_over_every_noisy_text(loss):
    model, x, exact = of_letters(loss), tensor([[2, 0, 1, 1, 0, 2]]), 0
    shown = tensor(list(product(range(3) if loss == "duo" else range(-1, 2), repeat=2)))
    z = x.repeat(9, 1)
    z[:, 3:5] = shown
    for t in usdm.T_MIN + (1 - usdm.T_MIN) * (torch.arange(400) + 0.5) / 400:
        alpha = model.schedule(t)[0]
        noise = (1 - alpha) * (1 / 3 if loss == "duo" else shown < 0)
        chance = (alpha * (shown == x[:, 3:5]) + noise).prod(1)
        exact += (
            float(chance @ model.token_nll(x.expand_as(z), z, t.expand(9))[:, 3:5].sum(1)) / 400
        )
    (nats,) = model.nll(["ba"], draws=4000, contexts=["ab"])
    assert abs(nats - exact) < 3 * nats.error < 0.1 * exact


def test_a_score_depends_on_no_neighbour_and_a_long_text_is_scored_whole():
    model = of_letters("duo")
    assert model.nll(["ab", "b" * 20], contexts="a")[1:] == model.nll("b" * 20, contexts=["a"])
    for context in None, "", "ab" * 9:
        if context is None:
            rows = list(likelihood.rows_alone(model, "aab" * 7))
        else:
            rows = list(likelihood.rows_after(model, "aab" * 7, context))
        scored = [row[~given].tolist() for row, given in rows]
        assert [token for part in scored for token in part if token < 2] == [0, 0, 1] * 7
        assert max(len(row) for row, _ in rows) == 8


def test_a_flow_has_no_likelihood(runs):
    with pytest.raises(ValueError, match="a flow has no likelihood"):
        nanodlm.load(runs["flow"]).nll("a")
