from probes import Panel, figures


def test_names_stay_text_in_tables_and_figures():
    named = [{"ckpt": name, "x": 1, "y": 2.0} for name in ("$\\nonsense{$", "a\x1b[2J", "b")]
    drawn = figures.pictures("title", named[::2], [Panel("x", "y"), Panel("ckpt", "y")])
    assert r"a\x1b[2J" in figures.table(named) and drawn[".png"]


def test_a_wide_table_is_folded_and_keeps_its_names_and_intervals():
    row = {
        f"rep_{i}{end}": value
        for i in range(12)
        for end, value in (("", 0.5), ("_ci", [0.25, 0.75]))
    }
    text = figures.table([{"ckpt": f"a long name, number {i}"} | row for i in range(3)])
    assert max(map(len, text.splitlines())) <= 115 and text.count("50.00% [25.00, 75.00]") == 36
    assert text.count("a long name, number 2") > 1
