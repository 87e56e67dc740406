"""Runs that differ only in their seed share a row, and are compared seed against seed."""

import shutil
from pathlib import Path

import pandas
import pytest
from conftest import PAIRS, SMALL_FLOW, fit, probed, tiny, write_sums

from probes import seeds


def names(*models):
    for index, model in enumerate(models):
        model.name = f"run{index}"
    return [run.group for run in seeds.runs_of(models).values()]


def test_a_row_is_named_after_what_sets_it_apart():
    base = [tiny("duo"), tiny("duo", seed=1, save_every=7)]
    assert names(*base) == ["loss=duo"] * 2
    assert names(*base, tiny("duo", ctr_lambda=0.02))[1:] == ["ctr_lambda=0", "ctr_lambda=0.02"]
    assert names(base[0], tiny("masked", seed=1)) == ["loss=duo", "loss=masked"]
    assert names(base[0], tiny("duo")) == ["run0", "run1"]  # a copy is no second seed
    private = [tiny("duo", seed=seed, data="") for seed in (0, 1)]  # as exports of any two texts
    assert names(*private) == ["run0", "run1"]

    edited = [tiny("duo", {"code": code}, seed=seed) for seed, code in enumerate(["aaa", "bbb"])]
    assert names(*edited) == ["code=aaa", "code=bbb"]
    forked = tiny("duo", {"forks": [{"name": "harsh.py", "digest": "1"}]}, seed=1)
    assert names(base[0], forked) == ["fork=none", "fork=harsh.py"]


def test_a_difference_is_from_the_first_row_and_seed_against_seed(capsys):
    figures = {("a", 0): 0.7, ("b", 1): 0.5, ("b", 0): 0.1, ("a", 1): 0.1, ("b", 2): 0.9}
    runs = {f"{group}{seed}": seeds.Run(group, seed) for group, seed in figures}
    rows = [
        {"ckpt": name, "rate": rate, "exact": rate * value}
        for name, value in zip(runs, figures.values())
        for rate in (1.0, 2.0)
    ]
    rows[2]["rare"] = rows[6]["rare"] = 1.0  # a column that only seed 1 has
    a, _, b, doubled = seeds.grouped(seeds.with_differences(rows, runs, {"rate"}), {"rate"})
    assert (a["ckpt"], a["seeds"], a["exact_span"]) == ("a", 2, [0.1, 0.7])
    assert (b["seeds"], b["paired_seeds"]) == (3, 2) and "exact_diff" not in a
    found = [b[name] for name in ("exact", "exact_sd", "exact_diff", "exact_diff_sd")]
    assert found == pytest.approx([0.5, 0.4, -0.1, 0.5**0.5])
    assert (doubled["rate"], doubled["exact_diff"]) == pytest.approx((2, -0.2))
    assert capsys.readouterr().err == "note: b2 gets no difference, as no run of a has seed 2\n"


def test_compare_gives_one_table_whose_columns_suit_the_models(no_downloads, capsys):
    kinds = {"masked": "--loss=masked", "base": "", "ctr": "--ctr_lambda=0.02"}
    for name, flags in kinds.items():
        for seed in 0, 1:
            fit(f"{flags} --seed={seed} --max_steps=3 --out_dir={name}-{seed}")
    ckpt = ",".join(f"{name}-{seed}" for name in kinds for seed in (0, 1))
    each_run = probed(f"compare --ckpt={ckpt} --num_samples=4 --eval_size=4")
    table = pandas.read_csv("probes/compare.csv").set_index("model")
    groups = ["loss=masked", "loss=duo ctr_lambda=0", "loss=duo ctr_lambda=0.02"]
    assert list(table.index) == [*groups, "real text"] and list(table["seeds"][:3]) == [2, 2, 2]
    assert table["churn"].notna().tolist() == [False, True, True, False]

    bits = [row["bits_per_byte"] for row in each_run[:6]]
    gain = (bits[4] - bits[0] + bits[5] - bits[1]) / 2
    assert table["bits_per_byte_diff"][groups[2]] == pytest.approx(gain)
    assert "The difference from loss=masked, seed against seed" in capsys.readouterr().out
    assert Path("probes/compare.tex").read_text().count(r"\begin{tabular}") == 2


def test_compare_takes_pairs_and_flows(runs, no_downloads):
    for name, flags in ("ar", "--loss=ar"), ("flow", SMALL_FLOW):
        fit(f"{PAIRS} {flags} --max_steps=2 --out_dir={name}", data=write_sums("sums.jsonl"))
    rows = probed("compare --ckpt=ar,flow --sources=sums.jsonl --num_samples=4 --steps=2")
    assert all({"exact", "passes"} <= row.keys() for row in rows) and "exact_diff" in rows[1]
    assert [row["trained_on"] for row in rows] == [4, 4]

    shutil.rmtree("probes")
    duo, flow, _ = probed(f"compare --ckpt={runs['duo']},{runs['flow']} --num_samples=4")
    assert "bits_per_byte" in duo and "bits_per_byte" not in flow and "entropy" in flow
