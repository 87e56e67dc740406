import math
from pathlib import Path

import pytest
from conftest import STORIES, probed, write

import sample


def score(texts, flags=""):
    write("texts.jsonl", [{"text": text} for text in texts])
    return probed(f"score --texts=texts.jsonl --scorer=none {flags}")[0]


def test_the_bar_comes_from_real_text_cut_to_the_same_length():
    line = "one two three four five six seven eight nine ten "
    Path("real.txt").write_text(f"{line * 4}\n" * 3)
    assert score([line], "--data=real.txt")["bar"] == 0
    assert score([line * 2], "--data=real.txt")["bar"] == pytest.approx(7 / 17)
    assert score([line * 2], "--words=10")["rep_median"] == 0


def test_the_shipped_corpus_has_its_known_repetition():
    (row,) = probed("score --texts=andersen --scorer=none")
    assert (row["n"], round(row["rep_median"], 4), round(row["rep_p95"], 4)) == (
        198,
        0.0038,
        0.0118,
    )


def test_a_megabyte_of_spaces_and_empty_texts_break_nothing():
    row = score(["a" + " " * 2**20 + "b c d e", "", " "], "--metrics=nonwords,bleu")
    assert (row["n"], row["skipped"], row["accept"]) == (3, 2, 1 / 3)


def test_sample_and_score_give_the_same_figures(runs, capsys):
    sample.main([f"--ckpt={runs['duo']}", "--out=a.jsonl"])
    said = capsys.readouterr().err
    assert f"entropy {probed('score --texts=a.jsonl --scorer=none')[0]['entropy']:.2f}" in said


def test_curves_has_every_column_and_prints_only_the_validations(runs, capsys):
    written = probed(f"curves --ckpt={runs['duo']}")
    assert {"bits_per_byte", "clean_acc", "ctr"} <= set().union(*written)
    assert len(written) > 40 > 2 * len(capsys.readouterr().out.splitlines())


@pytest.mark.hub
def test_every_metric_is_finite():
    judge = "--cola_model=distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    texts = ["", "a", *(story[:80] for story in STORIES[:20])]
    row = score(texts, f"--scorer=distilbert/distilgpt2 --metrics=all --data=andersen {judge}")
    for name in "gen_ppl", "clean_ppl", "entropy", "self_bleu", "cola", "mauve", "non_words":
        assert math.isfinite(row[name])
