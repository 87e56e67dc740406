import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import rows_of

import metrics
import probe
from nanodlm import pretrained
from nanodlm.corpus import Corpus

STORIES = [row["text"] for row in Corpus("andersen").rows()]
SCORER = "distilbert/distilgpt2"


def score(texts, *flags):
    Path("texts.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    probe.main(["score", "--texts=texts.jsonl", "--out_dir=.", "--device=cpu", *flags])
    return rows_of("score.jsonl")[0]


@pytest.fixture(scope="module")
def scorer():
    pytest.importorskip("transformers")
    return pretrained.Scorer(SCORER, torch.device("cpu"))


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


@pytest.mark.hub
def test_gen_ppl_is_that_of_an_unpadded_loop_at_any_batch_size(scorer):
    texts = ["Yes!", "One<|endoftext|>Two and three", "Wow! ! !", STORIES[0][:200], "a b c"]
    encoded, nll = list(map(scorer.encode, texts)), 0
    assert 50_256 in encoded[1] and 0 in encoded[0]
    for ids in map(torch.tensor, encoded):
        nll += scorer.model(ids[None], labels=ids[None]).loss.item() * (len(ids) - 1)
    count = sum(map(len, encoded)) - 5
    for batch_size in 1, 2, 5:
        totals = metrics.text_nll(encoded, scorer.surprise, batch_size=batch_size)
        assert totals.sum(0) == pytest.approx([nll, count], rel=1e-5)
    expected = pytest.approx(math.exp(nll / count), rel=1e-4)
    assert score(texts, f"--scorer={SCORER}")["gen_ppl"] == expected


def test_a_text_longer_than_the_window_has_every_token_but_the_first_scored():
    totals = metrics.text_nll([list(range(25))], lambda ids: ids[:, 1:].double(), window=8)
    assert totals.tolist() == [[sum(range(25)), 24]]


@pytest.mark.hub
def test_empty_texts_break_no_metric_and_are_not_clean():
    pytest.importorskip("mauve")
    texts = ["", " ", "a", *(story[:80] for story in STORIES[:20])]
    sentiment = "--cola_model=distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    row = score(texts, f"--scorer={SCORER}", "--metrics=all", "--data=andersen", sentiment)
    assert (row["n"], row["skipped"]) == (23, 3) and row["accept"] == pytest.approx(20 / 23)
    for name in "gen_ppl", "clean_ppl", "entropy", "self_bleu", "cola", "mauve", "non_words":
        assert math.isfinite(row[name])
    nothing = score(["", " "], f"--scorer={SCORER}", "--metrics=nonwords,bleu")
    assert (nothing["accept"], nothing["gen_ppl"], nothing["self_bleu"]) == (0, None, None)


@pytest.mark.hub
def test_a_low_gen_ppl_is_shown_with_the_repetition_that_earned_it(scorer, capsys):
    row = score(["The cat sat on the mat. " * 50], f"--scorer={SCORER}")
    assert row["gen_ppl"] < 2 and row["rep_median"] > 0.9 and row["accept"] == 0
    names = [line.split()[0] for line in capsys.readouterr().out.splitlines()]
    assert {"gen_ppl", "entropy", "rep_median", "scorer"} <= set(names) and "ppl" not in names


def test_the_bar_comes_from_real_text_cut_to_the_same_length():
    line = "one two three four five six seven eight nine ten "
    Path("real.txt").write_text(f"{line * 4}\n" * 3)
    assert score([line], "--scorer=none", "--data=real.txt")["bar"] == 0
    assert score([line * 2], "--scorer=none", "--data=real.txt")["bar"] == pytest.approx(7 / 17)
    assert score([line * 2], "--scorer=none", "--words=10")["rep_median"] == 0


def test_mauve_of_a_set_with_itself_another_and_too_few():
    pytest.importorskip("mauve")
    features = torch.randn(100, 8)
    assert metrics.mauve(features, features, seeds=2) == pytest.approx((1, 0), abs=0.01)
    assert metrics.mauve(features + 5, features, seeds=2)[0] < 0.1
    with pytest.raises(ValueError, match="needs 20 texts a side, and has 1"):
        metrics.mauve(features[:1], features)


def test_self_bleu_is_sacrebleus_against_the_other_texts():
    sacrebleu = pytest.importorskip("sacrebleu")
    a, b = "the old man went to the town", "the old man came to the sea at last"
    both = (sacrebleu.sentence_bleu(*pair).score for pair in ((a, [b]), (b, [a])))
    assert metrics.self_bleu([a, b]) == pytest.approx(sum(both) / 200)
    assert metrics.self_bleu([a] * 5) == pytest.approx(1)
    assert metrics.self_bleu([story[:300] for story in STORIES[:9]]) < 0.2


def test_non_words_and_acceptability():
    pytest.importorskip("wordfreq")
    assert metrics.non_words(["The psychloginism, of zq house", "green tree", ""]) == (0.25, 0.5)
    judge = lambda sentences: torch.tensor([float("good" in s) for s in sentences])  # noqa: E731
    assert metrics.acceptability(["A good one. A bad one!", "So good", "No"], judge) == 0.5
