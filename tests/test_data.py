import csv
import json
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from conftest import ROOT, fit, rows_of

import probe
from nanodlm import corpus, data, loading
from nanodlm.corpus import Corpus

BPE = data.BPE(2048)
TEXTS = ["Первая сказка, 第二个故事 🙂 and on it goes.", 'She said, "no <|endoftext|> here" twice.']


def tokens(source, column="text", **options):
    return loading.tokens_of(Corpus(str(source), column), BPE, **options)


def write(path, texts=TEXTS, column="text", newline="\n", encoding="utf-8", gap=""):
    path = Path(path)
    path.parent.mkdir(exist_ok=True, parents=True)
    if path.suffix.lower() == ".parquet":
        pq.write_table(pa.table({"id": range(len(texts)), column: texts}), path)
        return path
    with path.open("w", encoding=encoding, newline=newline) as file:
        file.write(gap)
        if path.suffix.lower() == ".csv":
            rows = [[column, "id"], *([text, 1] for text in texts)]
            csv.writer(file, lineterminator="\n" + gap).writerows(rows)
        elif path.suffix.lower() == ".jsonl":
            file.writelines(json.dumps({column: t}, ensure_ascii=False) + "\n" + gap for t in texts)
        else:
            file.write("\n".join(texts) + gap)
    return path


def score(path):
    probe.main(["score", f"--texts={path}", "--scorer=none", "--out_dir=scores"])
    return rows_of("scores/score.jsonl")[0] | {"texts": None}


@pytest.fixture(autouse=True)
def no_figures(monkeypatch):
    monkeypatch.setattr(probe.figures, "save", lambda *_: None)


def test_the_tokenizer_is_gpt2s_and_any_slice_spells_any_text():
    assert data.BPE().encode(["Hello world!"]) == [[15496, 995, 0]]
    for size in 257, 2048, 50_257:
        bpe = data.BPE(size)
        for text, ids in zip(TEXTS, bpe.encode(TEXTS)):
            assert max(ids) < bpe.eos == size - 1 and bpe.decode(ids) == text
    assert bpe.decode([0, 50_257, 0]) == "!!"


@pytest.mark.parametrize("suffix", [".txt", ".jsonl", ".csv", ".parquet"])
def test_a_file_as_people_save_it_reads_as_a_clean_one(suffix):
    clean = write(f"clean{suffix}")
    messy = write(
        f"mes données/é t{suffix.upper()}", newline="\r\n", encoding="utf-8-sig", gap="\n \n"
    )
    documents = [*map(str.strip, "\n".join(TEXTS).split(data.END))] if suffix == ".txt" else TEXTS
    expected = [token for ids in BPE.encode(documents) for token in [*ids, BPE.eos]]
    for source in clean, messy, messy.parent:
        assert tokens(source).stream.tolist() == expected
    assert score(messy) == score(clean) and score(clean)["n"] == 2


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "ok\ncafé".encode("cp1252"), "a.txt, line 2 is not UTF-8.*save"),
        ("a.txt", "text".encode("utf-16"), "a.txt, line 1 is not UTF-8"),
        ("a.txt", b" \n", "holds no text"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b', "a.jsonl, line 3.*one JSON object"),
        ("a.jsonl", b'{"body": "a"}', "line 1 has no 'text', only .'body'.*--text_column"),
        ("a.jsonl", b'{"text": null}', "line 1 has None for text"),
        ("a.jsonl", b'["a"]', "line 1 is not an object"),
        ("a.csv", b"text,id\none, two,3\n", "line 2 has 3 cells, not 2.*quote"),
        ("a.csv", b'text\n"never closed\nmore\n', "a.csv, line 3"),
        ("a.csv", b"id;text\n1;a;b\n", "line 2 has 3 cells, not 2.*with ';'"),
        ("a.csv", b"text,text\na,b\n", "names a column twice"),
        ("a.parquet", b"PAR1 and no more", "not whole parquet"),
        ("a.docx", b"PK\3\4\0", "a.docx, line 1 is not UTF-8 text"),
    ],
)
def test_a_bad_file_is_named_with_the_place_and_the_remedy(name, content, message):
    Path(name).write_bytes(content)
    for read in tokens, score:
        with pytest.raises(ValueError, match=message):
            read(name)


def test_a_spreadsheets_capitals_and_empty_rows_change_nothing():
    assert score(write("a.csv", column="Text", gap=",\n")) == score(write("b.csv"))


def test_a_line_with_a_megabyte_of_spaces_is_scored():
    assert score(write("a.txt", ["a" + " " * 2**20 + "b c d e"]))["accept"] == 1


def test_files_that_are_not_read_are_mentioned(capsys):
    write("folder/a.txt")
    Path("folder/notes.docx").write_text("left out")
    tokens("folder")
    assert "notes.docx" in capsys.readouterr().err


def test_cutting_a_long_document_does_not_change_its_tokens(monkeypatch):
    text = next(Corpus("andersen").rows())["text"] + "  \n\n x\t\ty  's \n z"
    monkeypatch.setattr(data, "PIECE", 37)
    assert tokens(write("a.txt", [text])).stream[:-1].tolist() == BPE.encode([text])[0]


def test_the_cache_follows_content_and_tokenizer_and_is_never_half_whole(monkeypatch):
    def interrupted():
        yield ["word " * 20]
        raise KeyboardInterrupt

    monkeypatch.setattr(data, "GROUP", 1)
    with pytest.raises(KeyboardInterrupt):
        data.prepare(interrupted(), "key", BPE)
    whole = data.prepare([["all of it"]], "key", BPE)
    assert BPE.decode(whole.stream.tolist()) == "all of it<|endoftext|>"
    assert data.prepare(interrupted(), "key", BPE).digest == whole.digest  # not read again
    assert data.prepare([["all of it"]], "key", data.BPE(257)).digest != whole.digest
    next(Path("out/cache").glob("*.bin")).write_bytes(b"")
    for tokenizer in BPE, data.BPE(257):
        assert data.prepare([["all of it"]], "key", tokenizer).stream[-1] == tokenizer.eos
    assert tokens(write("a.txt", ["one"])).digest != tokens(write("a.txt", ["two"])).digest


def test_preparing_ten_times_the_text_takes_no_more_memory(monkeypatch):
    monkeypatch.setattr(data, "GROUP", 2**15)
    monkeypatch.setattr(data, "THREADS", 2)
    peaks = []
    for size in 60_000, 600_000:
        Path("a.txt").write_text("word " * size)  # a single line
        tracemalloc.start()
        tokens("a.txt")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0]


def test_framed_rows_are_the_papers_packing_and_an_epoch_sees_each_once():
    rows = data.Sequences(np.arange(21), 6, 99, True, "text")
    batch, mask = rows.batch(0, 5, seed=0)
    assert sorted(batch.tolist()) == [[99, *range(i, i + 4), 99] for i in range(0, 20, 4)]
    assert mask.all() and not torch.equal(batch, rows.batch(1, 5, seed=0)[0])


def test_a_flows_rows_keep_to_one_document_and_lose_nothing():
    rows = data.Sequences(np.array([1, 2, 0, 3, 4, 5, 6, 7, 0, 8]), 4, 0, False, "text")
    batch, mask = rows.spread(10)
    assert [row[m].tolist() for row, m in zip(batch, mask)] == [
        [1, 2, 0],
        [3, 4, 5, 6],
        [7, 0],
        [8],
    ]


def test_too_little_text_gives_both_lengths():
    with pytest.raises(ValueError, match="training split has 3 tokens .* length 16"):
        fit("", data=str(write("a.txt", ["a b"])))
    with pytest.raises(ValueError, match="validation split.* has 5 tokens .* length 16"):
        fit("", data=str(write("b.txt", ["a " * 100])))


@pytest.fixture
def hub(monkeypatch):
    """Serves each hub id from a local folder of parquet, through the real `datasets`."""
    import datasets
    import huggingface_hub

    real, calls = datasets.load_dataset, []

    def load(name, *args, revision=None, **options):
        calls.append((name, revision, options))
        return real(str(Path("hub", name).resolve()), *args, cache_dir="hf", **options)

    monkeypatch.setattr(datasets, "load_dataset", load)
    monkeypatch.setattr(huggingface_hub.HfApi, "dataset_info", lambda *_, **__: None)
    return calls


def test_openwebtext_holds_out_its_last_documents(hub, monkeypatch):
    texts = [f"Document {i}." for i in range(50)]
    write("hub/Skylion007/openwebtext/plain_text/train-00000.parquet", texts)
    assert corpus.NAMED["openwebtext"].held_out_docs == 100_000
    monkeypatch.setitem(
        corpus.NAMED, "openwebtext", corpus.NAMED["openwebtext"]._replace(held_out_docs=2)
    )
    held_out = BPE.decode(tokens("openwebtext").validation.tolist())
    assert held_out == "Document 48.<|endoftext|>Document 49.<|endoftext|>"
    assert (tokens("openwebtext", max_docs=7).stream == BPE.eos).sum() == 7
    assert all("trust_remote_code" not in options for *_, options in hub)


@pytest.mark.parametrize("max_docs", [0, 45])
def test_an_interrupted_stream_is_not_read_again(hub, monkeypatch, max_docs):
    for shard in range(3):
        texts = [f"Document {shard}, {i}." * (i != 3) for i in range(20)]
        write(f"hub/some/body/train-0000{shard}.parquet", texts)
    monkeypatch.setattr(data, "GROUP", 200)
    monkeypatch.setattr(data, "NOTE_EVERY", 0)
    monkeypatch.setattr(data, "THREADS", 1)
    whole = tokens("some/body", max_docs=max_docs).stream.tolist()
    shutil.rmtree("out")
    read, cell = [], corpus.cell

    def breaking(row, *rest):
        read.append(row)
        if len(read) == 33:
            raise KeyboardInterrupt
        return cell(row, *rest)

    monkeypatch.setattr(corpus, "cell", breaking)
    with pytest.raises(KeyboardInterrupt):
        tokens("some/body", max_docs=max_docs)
    assert tokens("some/body", max_docs=max_docs).stream.tolist() == whole
    assert len(read) <= (max_docs or 60) + 16  # five groups under way; starting afresh is 33


def test_a_stream_that_breaks_on_the_way_is_named_and_leaves_no_cache(hub, monkeypatch):
    def stream(*_, **__):
        yield {"text": "The first document arrives."}
        raise RuntimeError("connection reset")

    monkeypatch.setattr("datasets.load_dataset", stream)
    with pytest.raises(OSError, match="someone/stories.*connection reset.*network"):
        tokens("someone/stories")
    assert not list(Path("out/cache").glob("*.json"))


SPLIT = "It 's a well @-@ known ( fact ) , $ 5 ."


@pytest.mark.parametrize(
    ("name", "file", "column", "expected"),
    [
        ("agnews", "data/test-00000.parquet", "text", SPLIT),
        ("wikitext", "raw/validation-0.parquet", "text", "It's a well-known (fact), $ 5 ."),
        ("lm1b", "plain_text/test/0000.parquet", "text", "It's a well @-@ known (fact), $5."),
        ("arxiv", "arxiv/validation/0000.parquet", "article", "It's a well-known (fact), $5."),
        (
            "pubmed",
            "pubmed/partial-validation/0.parquet",
            "article",
            "It's a well-known (fact), $5.",
        ),
        ("someone/stories", "train.parquet", "text", SPLIT),
    ],
)
def test_named_corpora_load_their_split_and_are_cleaned(hub, name, file, column, expected):
    source = Corpus(name)
    folder = Path("hub", source.hub.id)
    write(folder / file, [SPLIT], column)
    if name == "wikitext":
        card = "configs:\n- config_name: wikitext-103-raw-v1\n  data_files:\n"
        (folder / "README.md").write_text(
            f"---\n{card}  - split: validation\n    path: raw/*\n---\n"
        )
    assert [row["text"] for row in source.rows()] == [expected]
    assert hub[0][1] == ("refs/convert/parquet" if name in ("lm1b", "arxiv", "pubmed") else None)


def test_the_shipped_corpus_has_its_known_repetition():
    row = score(ROOT / "assets" / "andersen.jsonl")
    assert (row["n"], round(row["rep_median"], 4), round(row["rep_p95"], 4)) == (
        198,
        0.0038,
        0.0118,
    )


@pytest.mark.parametrize("mark", [";", "\t"])
def test_a_csv_may_have_semicolons_or_tabs_between_its_columns(mark):
    rows = [["size, in cm", "text"], ["1,5", "One, two; three.\tFour."], ["2", 'She said "no".']]
    for name, delimiter in ("commas.csv", ","), ("other.csv", mark):
        with open(name, "w", newline="") as file:
            csv.writer(file, delimiter=delimiter, quoting=csv.QUOTE_ALL).writerows(rows)
    assert score("other.csv") == score("commas.csv")
    Path("one.csv").write_text(f"text\nOne{mark} two.\n")  # only the header decides
    assert [row["text"] for row in Corpus("one.csv").rows()] == [f"One{mark} two."]


def test_a_folder_of_data_leaves_out_our_own_output():
    fit("--max_steps=1 --out_dir=run")
    Path("out/samples.jsonl").write_text('{"text": "a sample"}')
    assert Corpus(".").files == [Path("stories.jsonl")]
    assert Corpus("out").files == [Path("out/samples.jsonl")]  # asked for by name
