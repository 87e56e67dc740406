"""What the papers' tables need. test_probes.py looks for it in what each probe really gives."""

import re


def numbered(text):
    """The tables and figures that a text names."""
    return {
        (kind, n)
        for kind, numbers in re.findall(r"(Table|Figure)s? ([\d, -]+)", text.replace(" to ", "-"))
        for low, high in re.findall(r"(\d+)(?:-(\d+))?", numbers)
        for n in range(int(low), int(high or low) + 1)
    }


# A column that each table or figure of the papers cannot be drawn without.
COLUMNS = {
    "CTR-Reg": {
        "clean_acc": "Figure 1; Tables 1, 7, 9, 12-16, 18, 20",
        "copy_rate": "Table 21",
        "adopt": "Table 2",
        "nelbo_ppl": "Table 3",
        "group": "Figures 5, 8; Tables 4-6",
        "changed": "Figure 2",
        "mauve": "Figure 3; Table 17",
        "entropy": "Figures 4, 6, 7; Tables 8, 10, 11, 19",
    },
    "ACE": {
        "across_d": "Figure 1",
        "gap": "Figure 2; Table 10",
        "text": "Figure 3; Table 17",
        "matched_n": "Figure 5; Tables 1, 3, 6, 14",
        "alpha": "Table 2",
        "passes_per_clean": "Figure 6; Tables 4, 15",
        "cos_to_d": "Tables 5, 8, 9",
        "cos_own_shared": "Figure 4; Table 7",
        "wins": "Table 11",
        "energy_of_d": "Table 12",
        "non_words": "Table 13",
        "pearson": "Table 16",
    },
}


def needed_by(source):
    """The columns that a probe must give, from what it says that it reproduces."""
    columns = COLUMNS.get(source.partition(" ")[0], {})
    return {column for column, where in columns.items() if numbered(where) & numbered(source)}
