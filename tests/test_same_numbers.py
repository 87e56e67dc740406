"""The real commands give the losses and tokens in golden/commands.json to rounding.

Fresh and resumed runs of each family, every stored format, and the demos.
"""

import shutil
from pathlib import Path

import pytest
import torch
from conftest import FORMATS, SMALL, SMALL_FLOW, golden, release, rows_of, write, write_stories

import sample
import train

TINY = f"{SMALL} --data=stories.jsonl"
DIT = f"{TINY} --table_init=False"  # that table's last axes differ from one CPU to another
OWN_SIZE = DIT.replace("--vocab_size=300", "")
PAPER = TINY.replace("tiny", "paper")
STEERED = "--steps=4 --ace_lambda=9 --direction=d.pt"
PAIRS = f"{TINY} {SMALL_FLOW} --data=pairs.jsonl --source_column=source"
RECORDS = "--data=a.txt --lines --tokenizer=chars --pack=False"
RUNS = {  # train.py's flags, and then sample.py's for each set of samples
    "duo": (DIT, "--seed=0", "--steps=8 --temperature=0.7 --top_p=0.9", "--steps=4 --polish=5"),
    "duo ctr": (
        f"{DIT} --ctr_lambda=0.02",
        "--greedy_steps=3 --keep_bonus=1",
        "--prompt=He<gap:2> --greedy_steps=0",
    ),
    "nelbo": (
        f"{DIT} --loss=nelbo --ctr_lambda=0.02 --micro_batch=2",
        "--steps=16 --greedy_steps=0",
    ),
    "sedd": (f"{DIT} --loss=sedd --ctr_lambda=0.5", "--greedy_steps=2", "--steps=2 --polish=2"),
    "paper duo": (f"{PAPER} --ctr_lambda=0.02 --lr=0.01", "--steps=16 --greedy_steps=0"),
    "masked": (f"{DIT} --loss=masked", "--seed=0", "--prompt=He<gap:2> --temperature=0.7"),
    "ar": (f"{DIT} --loss=ar", "--seed=0", "--prompt=He --top_p=0.8"),
    "flow": (f"{TINY} {SMALL_FLOW}", "--steps=8", STEERED, "--steps=4 --guidance=1 --churn=0"),
    "paper flow": (f"{PAPER} {SMALL_FLOW} --encoder=table --micro_batch=2", "--steps=4"),
    "pairs": (PAIRS, "--prompt=a --steps=4", f"--sources=pairs.jsonl --num_samples=3 {STEERED}"),
    "records": (f"{OWN_SIZE} {RECORDS}", "--steps=16"),
    "bytes": (f"{OWN_SIZE} --tokenizer=bytes --val_data=a.txt", "--seed=0"),
    "fine-tune": (
        "--init_from=demo-tales --ctr_lambda=0.02 --batch_size=2 --eval_size=2 --precision=float32",
        "--steps=2 --temperature=0.1",
    ),
    "attractor": (
        f"--init_from={FORMATS}/flow.pt --attractor_weight=7 --direction={FORMATS}/direction.pt "
        "--data=stories.jsonl --batch_size=5 --eval_size=0 --precision=float32",
        "--steps=2",
    ),
}
STORED = ["duo", "flow", "2/duo", "2/flow", "3/duo", "3/masked", "3/ar"]
SHIPPED = {
    "demo-tales": "--steps=16 --greedy_steps=2",
    "demo-tales-ctr": "--repair=The_old_million_went_home.",
    "demo-fables": "--steps=8 --ace_lambda=2 --compare=False",
    "langflow": "--steps=3 --prompt=The",
    "plaid": "--steps=3",
}


def tokens(ckpt, flags):
    Path("samples.jsonl").unlink(missing_ok=True)
    flags = [flag.replace("_", " ") if "repair" in flag else flag for flag in flags.split()]
    sample.main(
        [f"--ckpt={ckpt}", "--device=cpu", "--num_samples=2", "--out=samples.jsonl", *flags]
    )
    return [row["tokens"] for row in rows_of("samples.jsonl")]


def logged():
    names = "loss", "ctr", "grad_norm", "val_loss", "val_loss_raw"
    log = rows_of("run/log.jsonl")
    return {name: [row[name] for row in log if name in row] for name in names}


def fresh_and_resumed(name):
    write_stories("stories.jsonl")
    write("pairs.jsonl", [{"source": f"a {i}", "text": f"b c {i}"} for i in range(99)])
    Path("a.txt").write_text("".join(f"{i * 7919 % 10**5}\n" for i in range(200)))
    torch.save(torch.arange(8.0), "d.pt")
    flags, *samplers = RUNS[name]
    train.main([*flags.split(), "--device=cpu", "--max_steps=4", "--out_dir=run"])
    train.main(["--resume", "--max_steps=6", "--out_dir=run"])
    return logged(), [tokens("run", flags) for flags in samplers]


def stored_and_resumed(name):
    shutil.copytree(FORMATS / "2", "out/cache")  # the flow's latents, so that it needs no T5
    Path("run").mkdir()
    shutil.copy(FORMATS / f"{name}.pt", "run/ckpt.pt")
    flags = "--seed=1" + " --greedy_steps=0" * ("duo" in name)
    before = tokens("run", flags)
    train.main(
        f"--resume --out_dir=run --max_steps=6 --data={FORMATS}/text.txt --device=cpu".split()
    )
    return logged(), [before, tokens("run", flags)]


def shipped(name):
    return {}, tokens(name if name.startswith("demo") else release(name), SHIPPED[name])


CASES = {f"run {name}": (fresh_and_resumed, name) for name in RUNS}
CASES |= {f"stored {name}": (stored_and_resumed, name) for name in STORED}
CASES |= {name: (shipped, name) for name in SHIPPED}


@pytest.mark.parametrize("case", CASES)
def test_a_command_gives_the_recorded_numbers(case):
    commands, name = CASES[case]
    log, samples = commands(name)
    recorded_log, recorded_samples = golden("commands")[case]
    for column, values in recorded_log.items():
        assert log[column] == pytest.approx(values, rel=5e-4, abs=1e-5), column
    assert samples == recorded_samples
