import shutil
import tracemalloc
from pathlib import Path

import pytest
from conftest import FORMATS, STORIES, write

from support.text import corpus, data, readers
from support.text.corpus import Corpus
from support.text.tokenizer import BPE, END, Fitted

SMALL_BPE = BPE(2048)


def tokens(name="a.txt", own=SMALL_BPE):
    return data.tokenise(Corpus(name), own)


def test_cutting_a_long_document_does_not_change_its_tokens(monkeypatch):
    Path("a.txt").write_text(text := STORIES[0] + "  \n\n x\t\ty  's \n z")
    monkeypatch.setattr(data, "PIECE", 37)
    assert tokens().stream[:-1].tolist() == SMALL_BPE.encode([text])[0]


def test_a_damaged_cache_is_made_again():
    Path("a.txt").write_text(STORIES[0])
    whole = tokens().stream.tolist()
    (path,) = Path("out/cache").glob("*.bin")
    for damaged in b"\xff" + path.read_bytes()[1:], b"":
        path.write_bytes(damaged)
        assert tokens().stream.tolist() == whole
    assert tokens(own=BPE(257)).stream.tolist() != whole


def test_an_interrupted_preparation_goes_on_where_it_stopped(monkeypatch):
    for name, value in ("GROUP", 200), ("PIECE", 60), ("THREADS", 1):
        monkeypatch.setattr(data, name, value)
    write("a.jsonl", [{"text": f"Document {i}. " * (1 + i % 9)} for i in range(50)])
    whole, seen, real = tokens("a.jsonl"), [], SMALL_BPE.encode
    expected = whole.stream.tolist(), whole[1:]
    shutil.rmtree("out")

    def encode(texts):
        seen.extend(texts)
        if "Document 40." in texts[0] + texts[-1] and not Path("stopped").exists():
            Path("stopped").touch()
            raise OSError("interrupted")
        return real(texts)

    monkeypatch.setattr(SMALL_BPE, "encode", encode)
    with pytest.raises(OSError, match="interrupted"):
        tokens("a.jsonl")
    seen.clear()
    again = tokens("a.jsonl")
    assert (again.stream.tolist(), again[1:]) == expected and "Document 20." not in "".join(seen)


def test_preparing_ten_times_the_text_takes_no_more_memory(monkeypatch):
    monkeypatch.setattr(data, "GROUP", 2**14)
    monkeypatch.setattr(data, "THREADS", 1)
    peaks = []
    for size in 100_000, 1_000_000:
        Path("a.txt").write_text("word " * size)  # a single line
        tracemalloc.start()
        tokens()
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 2 * peaks[0]


def test_every_format_of_cache_opens_and_a_newer_one_is_refused():
    text = (FORMATS / "text.txt").read_text()
    for folder in FORMATS, FORMATS / "4":
        assert (
            BPE(300).decode(data.open_cache(folder / "tokens.json").stream.tolist()) == text + END
        )
    wide = data.open_cache(FORMATS / "3/tokens.json").stream
    assert wide.tolist() == [*(65_536 + ord(letter) for letter in "wide"), 70_000]
    Path("tokens.json").write_text('{"format": 4}')
    with pytest.raises(ValueError, match="newer nanoDLM"):
        data.open_cache(Path("tokens.json"))


def test_no_cache_outlives_an_edit_to_how_text_is_read(monkeypatch):
    Path("a.txt").write_text("ONE TWO")
    before, real = tokens(), readers.lines
    monkeypatch.setattr(readers, "lines", lambda *args: map(str.lower, real(*args)))
    assert SMALL_BPE.decode(tokens().stream.tolist(), "") == "one two"
    assert data.by_digest(before.digest)  # a run that began on the old tokens can still resume


def test_a_fitted_vocabularys_cache_is_made_from_gpt2s_and_has_the_tokens_of_the_plain_way():
    texts = [*(story.strip() for story in STORIES[:20]), "第二个 naïve <|endoftext|> 😀"]
    write("a.jsonl", [{"text": text} for text in texts])
    fitted = Fitted(BPE().fitted(tokens("a.jsonl", BPE()).stream, 400))
    plain = [token for ids in fitted.encode(texts) for token in [*ids, fitted.eos]]
    assert tokens("a.jsonl", fitted).stream.tolist() == plain


def test_no_cache_outlives_an_edit_that_touches_only_a_late_row(monkeypatch):
    write("a.jsonl", [{"text": text} for text in [*STORIES[:40], "ring 555-0142"]])
    tokens("a.jsonl")
    cell = corpus.cell
    monkeypatch.setattr(corpus, "cell", lambda *args: cell(*args).replace("555-0142", "xxx-xxxx"))
    assert SMALL_BPE.decode(tokens("a.jsonl").stream[-20:].tolist(), "").endswith("ring xxx-xxxx")
