import re
import subprocess
import sys

import numpy as np
import pytest
from conftest import ROOT, STORIES, command, fit, write
from test_layout import CONCEPTS, FOLDERS, TOP, imported_by

import nanodlm


@pytest.mark.parametrize("name", ["ace_on_fables", "ctr_reg_on_letters"])
def test_a_script_to_read_imports_only_the_concept_files(name):
    assert imported_by(ROOT / "examples" / f"{name}.py") & {*TOP, *FOLDERS} <= {*CONCEPTS}


def percentages(name, before):
    out = subprocess.check_output([sys.executable, ROOT / f"examples/{name}.py"], text=True)
    return map(float, re.findall(rf"{before} ([\d.]+)%", out))


@pytest.mark.slow
def test_ctr_reg_keeps_more_clean_letters():
    without, with_it = percentages("ctr_reg_on_letters", "clean accuracy")
    assert with_it > without + 15


@pytest.mark.slow
def test_ace_removes_most_repetition():
    without, with_it = percentages("ace_on_fables", "4-grams")
    assert with_it < without / 3


@pytest.mark.slow
def test_block_diffusion_starts_from_a_masked_model():
    fit("--loss=masked --max_steps=2 --out_dir=masked")
    fork = f"--fork={ROOT}/examples/block_diffusion.py"
    flags = "--loss=block --init_from=masked --block=2 --max_steps=2 --eval_size=2 --out_dir=run"
    assert command("train.py", fork, *flags.split()).returncode == 0
    sampled = command("sample.py", fork, "--ckpt=run", "--steps=3")
    assert sampled.stdout.strip() and "; 3 steps" in sampled.stderr
    assert "with the fork block_diffusion.py" in command("sample.py", "--ckpt=run").stderr


@pytest.mark.slow
def test_lm_eval_gives_the_accuracy_of_a_loop_over_nll():
    import lm_eval
    from lm_eval.tasks import TaskManager

    from examples.lm_eval_adapter import NanoDLM

    questions = []
    for story in STORIES[-12:]:
        words = story.split()
        endings = [" ".join(words[start : start + 3]) for start in (20, 40, 60)]
        questions.append({"start": " ".join(words[:20]), "endings": endings, "answer": 0})
    write("questions.jsonl", questions)
    common = {"dataset_path": "json", "test_split": "train", "doc_to_text": "start"}
    common["dataset_kwargs"] = {"data_files": "questions.jsonl", "cache_dir": "hf"}
    tasks = {
        "multiple_choice": {"doc_to_choice": "endings", "doc_to_target": "answer"},
        "loglikelihood_rolling": {"doc_to_target": "start"},
        "generate_until": {
            "doc_to_target": "start",
            "generation_kwargs": {"until": [","], "max_gen_toks": 9},
        },
    }
    tasks = [common | own | {"task": kind, "output_type": kind} for kind, own in tasks.items()]
    manager = TaskManager(include_defaults=False)
    report = lm_eval.simple_evaluate(
        NanoDLM("demo-tales", draws=8), tasks=tasks, task_manager=manager, bootstrap_iters=0
    )

    model = nanodlm.load("demo-tales")
    scores = [model.nll([f" {e}" for e in q["endings"]], 8, contexts=q["start"]) for q in questions]
    assert (
        report["results"]["multiple_choice"]["acc,none"] == np.mean(np.argmin(scores, 1) == 0) > 0
    )
    theirs = [
        [-pair[0] for pair in row["filtered_resps"]] for row in report["samples"]["multiple_choice"]
    ]
    assert theirs == scores
    assert 1 < report["results"]["loglikelihood_rolling"]["bits_per_byte,none"] < 4
    written = [row["filtered_resps"][0] for row in report["samples"]["generate_until"]]
    assert any(written) and all("," not in text and len(text.split()) <= 9 for text in written)


@pytest.mark.hub
def test_the_notebook_runs(monkeypatch):
    import nbclient
    import nbformat

    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    notebook = nbformat.read(ROOT / "examples/tour.ipynb", 4)
    for cell in notebook.cells:
        cell.source = re.sub(r"STEPS = \d+", "STEPS = 2", cell.source)
    nbclient.NotebookClient(notebook, timeout=900).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert sum("image/gif" in output.get("data", {}) for output in outputs) == 4
