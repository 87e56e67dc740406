"""--repair and --polish."""

import pytest
import torch
from conftest import double
from torch.testing import assert_close

import nanodlm
import sample
import usdm
from families import uniform
from nanodlm import runtime, sampler
from nanodlm.corpus import Corpus
from probes import markov


def test_the_bonus_turns_the_leave_one_out_law_into_the_true_denoiser(runs):
    model, chain = nanodlm.load(runs["duo"]), markov.chain((0.1, 0.7, 0.2))
    model.config.vocab_size = 3
    bonus = uniform.defaults(model, sampler.Sampler(repair="a", damage=0.25))["keep_bonus"]
    z, alpha = torch.tensor([[0, 2, 1]]), double(0.75)
    x = torch.cartesian_prod(*[torch.arange(3)] * 3)
    joint = chain[x[:, :-1], x[:, 1:]].prod(1) * (alpha * (x == z) + (1 - alpha) / 3).prod(1)
    true = torch.einsum("n,nlk->lk", joint / joint.sum(), usdm.one_hot(x, 3).double())
    law = markov.from_the_others(chain, z, alpha)
    log_score = usdm.noised(law, alpha).log()
    log_score = log_score - usdm.pick(log_score, z)[..., None]
    for logits in law.log(), usdm.from_scores(log_score, z, 0.75):
        assert_close((logits + bonus * usdm.one_hot(z, 3)).softmax(-1)[0], true)


@pytest.mark.parametrize(
    ("stride", "temperature", "kept"), [(3, 1, True), (3, 0.5, False), (1, 1, False)]
)
def test_the_corrector_keeps_the_true_law_one_token_at_a_time(stride, temperature, kept):
    chain, generator = markov.chain((0.1, 0.7, 0.2)), runtime.seeded(0)
    z = markov.texts(chain, 20_000, 3, generator)

    def logits(z, at):
        return markov.from_the_others(chain, z, double(1))[:, at].log() / temperature

    *_, last = usdm.corrector(logits, z, 3, [generator] * len(z), z < 0, stride)
    x = torch.cartesian_prod(*[torch.arange(3)] * 3)
    shares = (last[:, None] == x).all(-1).double().mean(0)
    distance = (shares - chain[x[:, :-1], x[:, 1:]].prod(1) / 3).abs().sum() / 2
    assert (distance < 0.02) == kept and (last != z).double().mean() > 0.1


@pytest.mark.parametrize("name", ["duo", "sedd"])
def test_polishing_adds_its_passes_and_keeps_the_prompt(runs, name):
    model = nanodlm.load(runs[name])
    plain = list(model.states(steps=4, prompt="He"))
    polished = list(model.states(steps=4, prompt="He", polish=5))
    assert len(polished) == 9 and torch.equal(polished[3], plain[3])
    assert torch.equal(polished[-1][:, :2], plain[-1][:, :2])
    assert (polished[4] != polished[3]).any(0).nonzero().remainder(4).unique().tolist() == [0]


@pytest.mark.parametrize("size", [1, 14, 15, 22, 50])
def test_windows_give_each_position_its_own_features_with_context_around(size):
    class Positions:
        config = type("Config", (), {"length": 16})

        def __call__(self, z, sigma):
            assert z.shape[1] <= 16
            return torch.stack([z, z - z[:, 1:2], z[:, -2:-1] - z], -1)

    z = torch.arange(size + 2)[None]
    own, left, right = uniform.in_windows(Positions(), z, 1)[0].T
    assert own.tolist() == z[0].tolist()
    assert (left[4:-1] >= 3).all() and (right[1:-4] >= 3).all()


@pytest.mark.parametrize("name", ["demo-tales", "demo-tales-ctr"])
def test_repair_leaves_a_long_right_text_alone_and_marks_what_it_mends(name, capsys):
    text = "Then the mother wept. " + list(Corpus("andersen").rows())[-1]["text"][:900]
    sample.main([f"--ckpt={name}", f"--repair={text}"])
    said = capsys.readouterr()
    changed, _, total = said.err.split(" changed: ")[0].split()[-3:]
    assert said.out.startswith("Then the mother wept.") and int(changed) <= 0.02 * int(total)
    sample.main(
        [
            f"--ckpt={name}",
            "--repair=It was a very cold night, and the little boy could million go home.",
        ]
    )
    said = capsys.readouterr()
    assert "could not go home" in said.out and "could [not] go" in said.err
