"""Validation scores no token that was trained on, and all the others."""

import random
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from conftest import (
    SMALL_FLOW,
    STORIES,
    data_of,
    fit,
    json_tokenizer,
    probed,
    rows_of,
    small,
    write,
)

import train
from support.text import hub_data, overlap
from support.text.tokenizer import BPE
from support.text.tokenizer_json import JsonTokenizer, completed

FOOTER = " " + STORIES[3][:260]


def marks(trained, validated, tokenizer=None):
    """Each token of the validated texts, and whether the rule marks it."""
    tokenizer = tokenizer or BPE()
    training, stream = (
        np.array([token for ids in tokenizer.encode(texts) for token in [*ids, tokenizer.eos]])
        for texts in (trained, validated)
    )
    starts = np.arange(0, len(stream), 14)
    seen = overlap.trained_tokens(stream, starts, 14, [training], tokenizer)
    return stream, seen.flatten()[: len(stream)]


def sentences(count, words, seed):
    chance, vocabulary = random.Random(seed), STORIES[1].split()
    return [" ".join(chance.choices(vocabulary, k=words)) for _ in range(count)]


def by_brute_force(trained, validated):
    """The rule, for texts in which each byte is a token."""
    training, text = ("".join(f"{record}|" for record in side) for side in (trained, validated))
    lines = set(training.replace("|", "\n").split("\n"))
    seen = np.zeros(len(text), bool)
    for start in range(len(text) - 31):
        seen[start : start + 32] |= text[start : start + 32] in training
    for pattern, shortest in (r"[^|]+", 1), (r"[^|\n]+", 20):
        for match in re.finditer(pattern, text):
            if shortest <= len(match[0]) < 32 and match[0] in lines | set(trained):
                seen[match.start() : match.end() + 1] = True
    return seen


@pytest.mark.parametrize("seed", range(20))
def test_the_hashes_mark_what_brute_force_does(seed, monkeypatch):
    monkeypatch.setattr(overlap, "BLOCK", 50)
    chance = random.Random(seed)
    lines = ["".join(chance.choices("ab", k=chance.randint(1, 45))) for _ in range(24)]

    def records(pool):
        return ["\n".join(chance.choices(pool, k=chance.randint(1, 3))) for _ in range(12)]

    # No passage can match by running off the end of a text, as the two end differently.
    trained = ["x" * 40, *records(lines[:16]), "x" * 40]
    validated = ["y" * 40, *records(lines[8:]), "y" * 40]
    _, seen = marks(trained, validated, BPE(257))
    assert seen.tolist() == by_brute_force(trained, validated).tolist() and seen.any()


def test_a_footer_is_not_scored_and_the_message_before_it_is():
    trained, new = ([text + FOOTER for text in sentences(n, 8, n)] for n in (400, 40))
    stream, seen = marks(trained, new)
    left = BPE().decode(stream[~seen].tolist())
    assert FOOTER[20:40] not in left and all(" ".join(text.split()[2:5]) in left for text in new)


def test_a_revision_leaves_only_its_new_word():
    stream, seen = marks([STORIES[0]], [STORIES[0][:900] + " zebra" + STORIES[0][900:]])
    assert "zebra" in BPE().decode(stream[~seen].tolist()) and (~seen).sum() < 8


@pytest.mark.parametrize("kind", ["gpt2", "bert"])
def test_copied_lines_are_found_even_by_a_tokenizer_that_drops_line_breaks(kind):
    tokenizer = JsonTokenizer(completed(Path(json_tokenizer(kind, size=2000)).read_text(), []))
    lines = [re.sub("[.!?]", "", text) + " and so on." for text in sentences(200, 5, 0)]
    _, seen = marks(["\n".join(lines[:100])], ["\n".join(lines[99::-1])], tokenizer)
    _, new = marks(["\n".join(lines[:100])], ["\n".join(lines[100:])], tokenizer)
    assert seen.mean() > 0.98 and new.mean() < 0.02


@pytest.mark.parametrize("flags", ["", "--loss=masked", SMALL_FLOW])
def test_messages_with_a_footer_validate_on_their_own_words(flags):
    write("mail.jsonl", [{"text": text + FOOTER} for text in sentences(400, 8, 0)])
    fit(f"{flags} --length=64 --eval_size=16 --max_steps=1 --out_dir=run", data="mail.jsonl")
    assert 0.4 < data_of("run").held_out.seen.float().mean() < 0.9
    assert np.isfinite(rows_of("run/log.jsonl")[-1]["val_loss"])


def test_a_list_of_names_with_repeats_trains_and_validates_on_the_new_ones():
    Path("names.txt").write_text("\n".join(["emma", "lucas", "mia"] * 60 + ["lucia"]))
    fit("--tokenizer=chars --lines --pack=False --eval_size=50 --max_steps=1", data="names.txt")
    assert data_of(next(Path("out").glob("tiny*"))).held_out.counts.tolist() == [len("lucia") + 1]


def test_the_overlap_is_unknown_once_the_training_text_is_gone():
    fit("--max_steps=1 --out_dir=first")
    Path("b.txt").write_text(STORIES[30])
    train.main(["--init_from=first", "--data=b.txt", "--max_steps=1", "--out_dir=run"])
    shutil.rmtree("out/cache")
    assert probed("corruption --ckpt=run --eval_size=4")[0]["held_out"] == "yes"
    shutil.rmtree("out/cache")
    Path("stories.jsonl").unlink()
    assert probed("corruption --ckpt=run --eval_size=4")[0]["held_out"] == "unknown"


def test_the_papers_split_of_openwebtext_stays_as_it_is(monkeypatch):
    rows = [({"text": STORIES[0][:300]}, "row")] * 20
    monkeypatch.setattr(hub_data.DataSet, "rows", lambda self: rows)
    monkeypatch.setitem(hub_data.NAMED, "openwebtext", hub_data.DataSet("a/b", held_out_docs=5))
    train.main([*small("--max_steps=1 --out_dir=run"), "--data=openwebtext"])
    held_out = data_of("run").held_out
    assert held_out.verdict == "as in the paper" and not held_out.seen.any()

    # Wikipedia is in neither paper, so it is checked. Here it repeats the training text.
    with pytest.raises(ValueError, match="no row of text that was not trained on"):
        probed(f"corruption --ckpt=run --eval_size=4 --data={hub_data.SIMPLE_WIKIPEDIA}")
