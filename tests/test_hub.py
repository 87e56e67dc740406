import os
import re
import socket
import subprocess
import sys
import threading
from contextlib import nullcontext
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from conftest import ROOT, command, rows_of, small, texts_of

from support import hub
from support.text import data, hub_data
from support.text.corpus import Corpus
from support.text.tokenizer import BPE, END


def save(path, texts, column="text"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table({column: texts}), path)


@pytest.fixture
def served(monkeypatch):
    """Serves each hub id from a local folder of parquet, through the real `datasets`."""
    import datasets

    real, calls = datasets.load_dataset, []

    def load(name, *args, revision=None, **options):
        calls.append((name, revision, options))
        return real(str(Path("hub", name).resolve()), *args, cache_dir="hf", **options)

    monkeypatch.setattr(datasets, "load_dataset", load)
    return calls


def test_openwebtext_holds_out_its_last_documents(served, monkeypatch):
    save(
        "hub/Skylion007/openwebtext/plain_text/train-00000.parquet",
        [f"Number {i}." for i in range(50)],
    )
    web = hub_data.NAMED["openwebtext"]
    monkeypatch.setitem(hub_data.NAMED, "openwebtext", web._replace(held_out_docs=2))
    stream, split, *_ = data.tokenise(Corpus("openwebtext"), BPE())
    assert BPE().decode(stream[split:].tolist()) == f"Number 48.{END}Number 49.{END}"
    assert (data.tokenise(Corpus("openwebtext"), BPE(), max_docs=7).stream == BPE().eos).sum() == 7


def test_a_stream_that_breaks_on_the_way_is_named(served, monkeypatch):
    def stream(*_, **__):
        yield {"text": "The first document arrives."}
        raise RuntimeError("connection reset")

    monkeypatch.setattr("datasets.load_dataset", stream)
    with pytest.raises(OSError, match="someone/stories.*connection reset.*network"):
        texts_of("someone/stories")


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
def test_named_corpora_load_their_split_and_are_cleaned(served, name, file, column, expected):
    source = Corpus(name)
    folder = Path("hub", source.hubs[0].id)
    save(folder / file, [SPLIT], column)
    if name == "wikitext":
        card = "configs:\n- config_name: wikitext-103-raw-v1\n  data_files:\n"
        (folder / "README.md").write_text(
            f"---\n{card}  - split: validation\n    path: raw/*\n---\n"
        )
    assert texts_of(name) == [expected]
    assert served[0][1] == ("refs/convert/parquet" if name in ("lm1b", "arxiv", "pubmed") else None)


@pytest.fixture
def offline():
    """No compiler, and a hub that refuses every connection."""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{closed.getsockname()[1]}", "HF_HOME": "hf"}
        yield {
            "PATH": "",
            "CXX": "none",
            "CUDA_VISIBLE_DEVICES": "",
            "OMP_NUM_THREADS": os.getenv("OMP_NUM_THREADS", "2"),
        } | hub


@pytest.mark.parametrize(
    ("line", "wanted"),
    [
        ("train.py --preset=tiny --data=openwebtext", "Skylion007/openwebtext"),
        ("sample.py --ckpt=s-sahoo/duo", "s-sahoo/duo"),
        ("probe.py score --texts=andersen --scorer=openai-community/gpt2", "openai-community/gpt2"),
    ],
)
@pytest.mark.slow
def test_a_download_that_cannot_happen_is_named(offline, line, wanted):
    result = command(*line.split(), env=offline)
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert re.match(f"error: cannot .*{wanted}.*network", result.stderr.splitlines()[-1])


@pytest.mark.slow
def test_the_real_commands_need_no_network_and_no_compiler(offline):
    trained = command("train.py", *small("--ctr_lambda=0.02 --max_steps=5"), env=offline)
    assert trained.returncode == 0 and trained.stderr.startswith("preset tiny (--preset=small")
    assert "CTR-Reg weight 3.35" in trained.stderr and "tokens/s" in trained.stderr

    steered = command("sample.py", "--ace_lambda=2", "--num_samples=1", env=offline)
    assert len(steered.stdout.split()) > 20 and "using demo-fables" in steered.stderr
    assert "seq-rep-4" in steered.stderr.splitlines()[-1]

    assert command("probe.py", "corruption", "--eval_size=64", env=offline).returncode == 0
    plain, ctr = rows_of("out/probes/corruption.jsonl")[1::4]
    assert ctr["clean_acc"] > plain["clean_acc"] + 0.2


@pytest.mark.parametrize(
    ("name", "parts"),
    [
        ("wikimedia/wikipedia:20231101.fa", ("wikimedia/wikipedia", "20231101.fa", "train")),
        ("some/set::test", ("some/set", None, "test")),
        ("some/set:en:validation", ("some/set", "en", "validation")),
    ],
)
def test_a_hub_name_may_give_a_config_and_a_split(name, parts):
    assert Corpus(name).hubs[0][:3] == parts


def test_a_chosen_column_is_read_or_else_named(monkeypatch, capsys):
    row = {"text": "Body.", "title": "Title."}
    monkeypatch.setattr("datasets.load_dataset", lambda *_, **__: [row])
    assert list(Corpus(hub_data.SIMPLE_WIKIPEDIA, "title").documents()) == [["Title."]]
    assert not capsys.readouterr().err
    assert list(Corpus("agnews", "title").documents()) == [["Body."]]
    assert "give its whole id, fancyzhx/ag_news" in capsys.readouterr().err


def test_a_null_text_on_the_hub_is_skipped(served):
    save("hub/someone/stories/test.parquet", ["one", None, "two"])
    assert texts_of("someone/stories::test") == ["one", "two"]


@pytest.mark.slow
def test_a_download_outlasts_one_refusal_for_too_many_requests():
    content, asked = b"{}", []

    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            asked.append(self.path)
            self.send_response(429 if len(asked) == 1 else 200)
            for name, value in ("ETag", '"a"'), ("X-Repo-Commit", "0" * 40), ("Content-Length", 2):
                self.send_header(name, str(value))
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(content)

    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": "hf"}
        code = "from support import hub; print(hub.file_of('some/model', 'a.json').read_text())"
        out = subprocess.check_output([sys.executable, "-c", code], env=env | {"PYTHONPATH": ROOT})
        server.shutdown()
    assert out.strip() == content and len(asked) > 2


@pytest.mark.parametrize(("refusals", "gets_it"), [(["429"], True), (["404"], False)])
def test_a_models_list_of_files_is_asked_for_again_after_a_429(refusals, gets_it, monkeypatch):
    def snapshot(name, allow_patterns):
        if refusals:
            raise OSError(refusals.pop())
        return "here"

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot)
    monkeypatch.setattr(hub.time, "sleep", lambda seconds: None)
    with nullcontext() if gets_it else pytest.raises(OSError, match="404"):
        assert hub.download("some/model") == Path("here")
