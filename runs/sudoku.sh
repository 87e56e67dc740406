#!/usr/bin/env bash
# The table in docs/order.md: every method on three seeds, scored on each file of puzzles.
# It takes about 90 minutes on one core. Rerun it to go on.
#     bash runs/sudoku.sh easy.txt hard.txt
set -euo pipefail
D=out/sudoku
mkdir -p $D
awk 1 "$@" > $D/puzzles.txt # one run solves all the files

for seed in ${SEEDS:-0 1 2}; do
  for method in ar masked uniform ctr_reg self_conditioned; do
    name=$D/$method-$seed
    [ -e $name.txt ] || python examples/sudoku.py --method=$method --seed=$seed \
      --puzzles=$D/puzzles.txt --out=$name.txt --gif=$name.gif > $name.log
  done
done

python - "$@" <<'PY'
import sys
from pathlib import Path
from examples import sudoku_game as sudoku

for path in sorted(Path("out/sudoku").glob("*-*.txt")):
    answers = iter(sudoku.as_grid(line[:81]) for line in path.read_text().splitlines())
    print(f"{path.stem:20}", end="")
    for name in sys.argv[1:]:
        solved = [sudoku.solves(next(answers), puzzle) for puzzle in sudoku.read_puzzles(name)]
        print(f"  {Path(name).stem} {sum(solved) / len(solved):6.1%}", end="")
    print(" ", path.with_suffix(".log").read_text().splitlines()[0].partition(", ")[2])
PY
