import tracemalloc

import pytest
from conftest import json_tokenizer, tiny

import nanodlm
from support.text import tokenizer_json
from support.text.prompts import Prompt, Repair
from support.text.rows import Layout
from support.text.tokenizer import BPE, END


def tokenizer_of(kind):
    if kind == "ours":
        return BPE(300)
    return tokenizer_json.JsonTokenizer(tokenizer_json.description_of(json_tokenizer(kind), []))


def text_of(prompt, tokens):
    return "".join(text for text, _ in prompt.spans(tokens))


@pytest.mark.parametrize("kind", ["ours", "llama", "bert", "gpt2"])
def test_what_is_unchanged_is_the_users_own_characters(kind):
    own = tokenizer_of(kind)
    text = "The miller's cat  (Zoë) sold\nnaïve bread."
    if kind == "bert":
        text = "The Miller's cat  sold\nnaïve bread."
    repair = Repair(text, own, Layout(16, own.eos, framed=True, pack=True))
    assert text_of(repair, repair.tokens) == text
    prompt = Prompt("He Sold <gap:1>, and", own, Layout(64, own.eos, framed=True, pack=True))
    filled = (
        [own.ids[b" a"] if token < 0 else token for token in prompt.tokens]
        if kind != "ours"
        else None
    )
    filled = filled or [own.encode([" a"])[0][0] if token < 0 else token for token in prompt.tokens]
    assert text_of(prompt, filled) == "He Sold a, and"
    assert own.decode(filled[1:]).lower() == "he sold a, and"  # which is what the model reads


def test_a_repair_never_leaves_half_a_character():
    text = "She was naïve Zoë, and 第二 came."
    for seed in range(3):
        (mended,) = nanodlm.load("demo-tales").sample(repair=text, damage=0.3 * seed + 0.1)
        assert "\ufffd" not in mended.text


def test_an_end_of_text_in_a_gap_cuts_off_nothing():
    model = tiny("duo", vocab_size=300, length=32, pack=False)
    prompt = model.template(model.Sampler(prompt="He was <gap:2> in it."), 0)
    tokens = [model.tokenizer.eos if token < 0 else token for token in prompt.tokens]
    assert prompt.read([*tokens, 0, 299, 0])[0] == "He was in it.!"


def test_a_prompt_is_read_as_training_text_is_and_survives_every_step(runs):
    model = nanodlm.load(runs["duo"])
    wanted = model.templates(model.Sampler(prompt=f"a\r\n<gap:2> b{END}c "), range(1))
    assert model.tokenizer.decode(wanted[wanted >= 0].tolist()) == f"{END}a\n b{END}c"
    for state in model.states(
        prompt=f"a\r\n<gap:2> b{END}c", steps=6, greedy_steps=2, num_samples=1
    ):
        assert (state == wanted)[wanted >= 0].all()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (" " * 1_500_000, "over 100,000 characters"),
        ("<gap:999999>" * 2000, "over the model's 62 tokens"),
        ("a " * 99, "over the model's 62 tokens"),
        ("a <gap>", "needs its size"),
    ],
    ids=["spaces", "gaps", "words", "no size"],
)
def test_a_prompt_past_a_limit_is_refused_at_once(text, message):
    own = BPE()
    tracemalloc.start()
    with pytest.raises(ValueError, match=message):
        Prompt(text, own, Layout(64, own.eos, framed=True, pack=True))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 50e6
