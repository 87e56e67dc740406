"""The adapter keeps lm-evaluation-harness's contract, checked on a left-to-right model."""

from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from conftest import fit

import nanodlm
from examples.lm_eval_adapter import NanoDLM

LINE = "the cat sat on the mat\nand then it ran off\n"


@pytest.fixture(scope="module")
def ckpt(tmp_path_factory):
    """A model that knows two lines by heart."""
    folder = tmp_path_factory.mktemp("ar")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        Path("a.txt").write_text(LINE * 200)
        flags = "--loss=ar --width=32 --length=24 --max_steps=150 --eval_size=0 --out_dir=run"
        fit(flags, data="a.txt")
    return str(folder / "run")


def requests(*arguments):
    return [SimpleNamespace(args=each) for each in arguments]


@pytest.mark.parametrize(
    ("context", "text", "is_greedy"),
    [
        ("the cat sat on the", " mat", True),
        ("the cat sat on the ", "mat", True),
        ("the cat sat on the mat\n", "and then", True),
        ("the cat sat on the", " cat", False),
    ],
)
def test_a_log_likelihood_is_the_direct_computation(ckpt, context, text, is_greedy):
    model = nanodlm.load(ckpt)
    whole, before = model.tokenizer.encode([context + text, context.rstrip()])
    x = torch.tensor([model.tokenizer.eos, *whole])
    log_p = model.logits(x[None, :-1])[0].log_softmax(-1)[len(before) :]
    direct = log_p.gather(-1, x[1 + len(before) :, None]).sum().item()
    assert (log_p.argmax(-1) == x[1 + len(before) :]).all() == is_greedy

    ((ours, greedy),) = NanoDLM(ckpt).loglikelihood(requests((context, text)))
    assert ours == pytest.approx(direct, abs=1e-3) and greedy == is_greedy
    if not context.endswith("\n"):
        assert model.nll([text], contexts=[context])[0] == pytest.approx(-direct, abs=1e-3)


def test_generation_is_greedy_unless_told_and_obeys_its_arguments(ckpt):
    adapter = NanoDLM(ckpt, device="cpu", batch_size=1)

    def written(context, count=1, **arguments):
        return adapter.generate_until(requests(*[(context, arguments)] * count))

    assert written("the cat sat on the mat\n", 2, until=["\n"]) == ["and then it ran off"] * 2
    assert written("the cat sat on the ", until="\n") == ["mat"]
    assert written("the cat", max_new_tokens=2, num_beams=1) == [" sat on"]
    assert written("the cat", max_gen_toks=65) == [(LINE * 6)[7 : 7 + 5 * len(LINE)]]
    assert len(set(written("the", 4, do_sample=True, temperature=5.0, max_gen_toks=8))) == 4
    with pytest.raises(ValueError, match="num_beams"):
        written("the", num_beams=4)
    with pytest.raises(TypeError, match="drawz"):
        NanoDLM(ckpt, drawz=3)
    with pytest.raises(ValueError, match="not on this machine"):
        NanoDLM(ckpt, device="cuda:99")


@pytest.mark.parametrize(("check_greedy", "samples"), [(True, 1), (False, 0)])
def test_the_choices_of_one_question_share_one_sample(ckpt, check_greedy, samples):
    adapter = NanoDLM(ckpt, check_greedy=check_greedy)
    adapter.model.states = Mock(wraps=adapter.model.states)
    choices = [("the cat sat on the", f" {word}") for word in ("mat", "cat", "it")]
    adapter.loglikelihood(requests(*choices))
    assert adapter.model.states.call_count == samples
