"""Validation leaves out what was trained on, and only that."""

import random

import numpy as np
import pytest
from conftest import STORIES, fit, probed, write

from support.text import overlap
from support.text.rows import Layout, Rows
from support.text.tokenizer import BPE

TOKENIZER = BPE()
FOOTER = " " + STORIES[3][:260]


def stream_of(texts):
    return np.array([i for ids in TOKENIZER.encode(texts) for i in [*ids, TOKENIZER.eos]])


def share_seen(trained, validated, length=64, pack=True):
    layout = Layout(length, TOKENIZER.eos, framed=True, pack=pack)
    memory = overlap.Memory([overlap.remembered(stream_of(trained), layout, False)], layout.eos)
    rows = Rows(stream_of(validated), layout)
    sizes = rows.read(rows.starts).mask.sum(1).numpy() - (length - rows.span)
    return memory.seen_rows(rows.stream, rows.starts, sizes).mean()


def sentences(count, words, seed):
    chance, vocabulary = random.Random(seed), STORIES[1].split()
    return [" ".join(chance.choices(vocabulary, k=words)) for _ in range(count)]


def log_lines(count, seed):
    chance = random.Random(seed)
    return [
        f"10.0.{chance.randrange(4)}.{chance.randrange(256)} - - [12/Mar/2024:10:"
        f'{chance.randrange(60):02}:{chance.randrange(60):02} +0000] "GET /api/items HTTP/1.1" '
        f'{chance.choice([200, 404])} "-" "Mozilla/5.0 (X11; Linux x86_64) Gecko/20100101"'
        for _ in range(count)
    ]


@pytest.mark.parametrize("pack", [True, False])
@pytest.mark.parametrize("copies", [1, 12, 100])
def test_a_document_is_seen_however_often_it_was_trained_on(copies, pack):
    document = STORIES[0][:2000]
    assert share_seen([document] * copies + sentences(20, 50, 0), [document], pack=pack) == 1


def test_a_text_pasted_into_one_file_many_times_is_seen():
    pasted = STORIES[0][:4000]
    trained = "\n".join(pasted + text for text in sentences(12, 30, 0))
    assert share_seen([trained], ["Again: " + pasted]) > 0.9


@pytest.mark.parametrize("pack", [True, False])
def test_short_records_are_seen_in_any_order_and_new_ones_are_not(pack):
    records = sentences(300, 3, 0)
    assert share_seen(records, records[::-1], pack=pack) == 1
    assert share_seen(records, sentences(300, 3, 1), pack=pack) == 0


def test_a_trained_passage_is_seen_at_any_offset_and_new_text_is_not():
    assert share_seen([STORIES[0]], [STORIES[0][1003:6000]]) == 1
    assert share_seen([STORIES[0]], [STORIES[1]]) == 0


@pytest.mark.parametrize("pack", [True, False])
@pytest.mark.parametrize("length", [16, 64, 512])
def test_a_footer_is_no_leak_and_hides_none(length, pack):
    trained, new = ([text + FOOTER for text in sentences(n, 8, n)] for n in (400, 40))
    assert share_seen(trained, new, length, pack) < 0.03
    assert share_seen(trained, trained[:40], length, pack) == 1


@pytest.mark.parametrize("as_one_file", [True, False])
def test_a_server_log_is_no_leak(as_one_file):
    trained, new = log_lines(2000, 0), log_lines(100, 1)
    if as_one_file:
        trained, new = ["\n".join(trained)], ["\n".join(new)]
    assert share_seen(trained, new) < (0.4 if as_one_file else 0.1)  # short fields match by chance


def test_the_real_commands_refuse_a_repeated_document_and_take_messages_with_a_footer():
    write("same.jsonl", [{"text": text} for text in [STORIES[0][:800]] * 12])
    with pytest.raises(ValueError, match="no row of text that was not trained on"):
        fit("--max_steps=1", data="same.jsonl")
    write("mail.jsonl", [{"text": text + FOOTER} for text in sentences(400, 8, 0)])
    fit("--max_steps=1 --out_dir=run", data="mail.jsonl")
    assert probed("corruption --ckpt=run --eval_size=8")[0]["held_out"] == "yes"


def test_a_corpus_too_large_to_hash_is_not_vouched_for(monkeypatch, capsys):
    monkeypatch.setattr(overlap, "MOST_TOKENS", 100)
    fit("--max_steps=1 --out_dir=run")
    assert "validation may overlap" in capsys.readouterr().err
    assert probed("corruption --ckpt=run --eval_size=8")[0]["held_out"] == "unknown"
