import io

import pandas
import pytest
from matplotlib.figure import Figure

import probe
from probes import PROBES, Panel, figures, tables

FRONTIER = probe.PROBES["frontier"]


def test_a_table_of_differences_names_each_rows_conditions():
    rows = [
        {"ckpt": "b", "greedy_steps": g, "gen_ppl": 2.0, "gen_ppl_diff": 1.0, "paired_seeds": 1}
        for g in (0, 5)
    ]
    _, (_, differences) = tables.frames(rows, FRONTIER)
    assert list(differences.index) == [("b", "0"), ("b", "5")]


def test_names_stay_text_in_tables_and_figures():
    names = "$\\nonsense{$", "a\x1b[2J", "=1+1", "50%_b"
    named = [{"ckpt": name, "x": 1, "y": 2.0} for name in names]
    drawn = figures.pictures("title", named[::2], [Panel("x", "y"), Panel("ckpt", "y")])
    assert drawn[".pdf"].startswith(b"%PDF") and r"a\x1b[2J" in tables.for_terminal(named, FRONTIER)
    assert pandas.read_csv(io.StringIO(tables.as_csv(named)))["model"][2] == "'=1+1"
    latex = tables.as_latex(named, FRONTIER)
    assert r"50\%\_b" in latex and r"\nonsense" not in latex


def test_a_wide_table_is_folded_and_keeps_its_names_and_intervals():
    row = {}
    for index in range(12):
        row |= {f"rep_{index}": 0.5, f"rep_{index}_ci": [0.25, 0.75]}
    rows = [{"ckpt": f"a long name, number {i}"} | row for i in range(3)]
    text = tables.for_terminal(rows, FRONTIER)
    assert max(map(len, text.splitlines())) <= 115 and text.count("50.00% [25.00, 75.00]") == 36
    assert text.count("a long name, number 2") > 1


def test_the_frontier_has_words_on_its_axes_labels_on_its_points_and_a_band(monkeypatch):
    drawn = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: drawn.append(figure))
    rows = [
        {"ckpt": "a", "greedy_steps": g, "entropy": 4.0 - g, "gen_ppl": y, "gen_ppl_span": [9, 99]}
        for g, y in ((0, 80.0), (3, 20.0))
    ]
    figures.pictures(PROBES["frontier"].title, rows, PROBES["frontier"].panels)
    (axes,) = drawn[0].axes
    assert (axes.get_xlabel(), axes.get_ylabel()) == ("Entropy (nats)", "Gen-PPL")
    assert [text.get_text() for text in axes.texts] == ["0", "3"]
    heights = axes.collections[0].get_paths()[0].vertices[:, 1]
    assert (heights.min(), heights.max()) == pytest.approx((9, 99))
