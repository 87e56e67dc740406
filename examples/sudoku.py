"""Teach one small network to solve Sudoku in five ways, and see why the order of writing matters.

    python examples/sudoku.py                       DiffusionGemma's recipe
    python examples/sudoku.py --method=masked       or ar, uniform, ctr_reg
    python examples/sudoku.py --puzzles=my.txt --out=answers.txt

The script makes its own grids, trains for five minutes, and then solves puzzles that it has never
seen. A left-to-right model must guess the first cell before it has worked out any other. A
diffusion model can start with the cells that are easy. docs/order.md is the lesson, and the
game itself is in sudoku_game.py.

Shapes: a grid is 81 cells, each a digit from 0 to 8 (printed as 1 to 9), or BLANK.
"""

import argparse
import importlib.util
import random
import sys
import time
from collections.abc import Iterator
from functools import partial
from itertools import groupby
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import tqdm

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # the checkout

import confidence
import ctr_reg
import usdm
from examples import sudoku_game as game
from examples.sudoku_game import BLANK, BOX, COLUMN, ROW, K
from model import zeroed
from support import cli, files, optim

# Every method has the same network, optimiser and training time.
WIDTH = 32
DEPTH = 16
MESSAGE = 16  # the size of what a cell tells its peers
GRIDS = 500  # each is disguised anew whenever it is drawn
BATCH_SIZE = 32
MUON_LR = 0.02
ADAM_LR = 6e-3
CLUE_SHARE = (0.28, 0.45)  # the least and the most, in a training grid
CTR_LAMBDA = 0.2

# Every sampler has at most one network pass for each cell. Each was tuned on generated puzzles.
MAX_PASSES = 81
MASKED_BOUND = 0.001  # these three are entropy bounds; see confidence.py
UNIFORM_BOUND = 0.3
SELF_CONDITIONED_BOUND = 0.01
UNIFORM_ALPHA = 0.3  # the noise level that a uniform-state network is told while it solves

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


# 1. The data.


def training_batch(grids: Tensor) -> tuple[Tensor, Tensor]:
    """Draw grids x (B, 81), each under a new disguise, and choose which cells are clues."""
    B = BATCH_SIZE

    def shuffled_lines() -> Tensor:
        bands = torch.rand(B, 3).argsort()
        within = torch.rand(B, 3, 3).argsort()
        return (3 * bands[:, :, None] + within).flatten(1)

    # Reordering the bands, the lines within a band or the digits leaves a grid valid.
    cells = (9 * shuffled_lines()[:, :, None] + shuffled_lines()[:, None, :]).flatten(1)
    x = grids[torch.randint(len(grids), (B,))].gather(1, cells)
    x = torch.rand(B, K).argsort().gather(1, x)
    clue = torch.rand(B, 81) < torch.empty(B, 1).uniform_(*CLUE_SHARE)
    return x.to(DEVICE), clue.to(DEVICE)


# 2. The network. It is a transformer whose attention is fixed: each cell reads the other cells of
# its row, of its column and of its box. That is all it is told of the rules.


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(WIDTH)
        self.send = nn.Linear(WIDTH, 3 * MESSAGE, bias=False)
        self.receive = nn.Linear(3 * MESSAGE, WIDTH, bias=False)
        self.norm2 = nn.LayerNorm(WIDTH)
        self.up = nn.Linear(WIDTH, 2 * WIDTH)
        self.down = zeroed(nn.Linear(2 * WIDTH, WIDTH))

    def forward(self, u: Tensor, peers: Tensor) -> Tensor:
        """Update the cells' vectors u (81, B, WIDTH), from their peers and then by an MLP."""
        messages = self.send(self.norm1(u)).unflatten(-1, (3, MESSAGE)).permute(2, 0, 1, 3)
        summed = (peers @ messages.flatten(2)).view(messages.shape)
        u = u + self.receive(summed.permute(1, 2, 0, 3).flatten(2))
        return u + self.down(F.relu(self.up(self.norm2(u))))


class Solver(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(2 * K + 1, WIDTH)  # nine digits, nine clues and a blank
        self.time = zeroed(nn.Linear(1, WIDTH))
        self.feedback = zeroed(nn.Linear(K, WIDTH, bias=False))
        self.blocks = nn.ModuleList(Block() for _ in range(DEPTH))
        self.norm = nn.LayerNorm(WIDTH)
        self.head = zeroed(nn.Linear(WIDTH, K))
        self.passes = 0  # how many grids it has read

        # peers[0, i, j] is above 0 if cells i and j share a row; then a column; then a box.
        units = torch.tensor([ROW, COLUMN, BOX])
        shared = (units[:, :, None] == units[:, None, :]) & ~torch.eye(81, dtype=torch.bool)
        self.register_buffer("peers", shared / 4)

    def forward(
        self, z: Tensor, clue: Tensor, alpha: Tensor | None = None, p: Tensor | None = None
    ) -> Tensor:
        """Guess every cell from the grids z (B, 81), and return logits (B, 81, K).

        alpha (B, 1) is the noise level, and p (B, 81, K) is the last guess, for self-conditioning.
        """
        self.passes += len(z)
        u = self.embedding(torch.where(clue, z + K, z).masked_fill(z == BLANK, 2 * K))
        if alpha is not None:
            u = u + self.time(alpha.float()[..., None])
        if p is not None:
            u = u + self.feedback(p)
        u = u.transpose(0, 1).contiguous()
        for block in self.blocks:
            u = block(u, self.peers)
        return self.head(self.norm(u)).transpose(0, 1)


# 3. The five losses. Each takes grids x and their clues, and scores the cells that are not clues.


def noise_level(x: Tensor) -> Tensor:
    """Draw t (B, 1). The square root favours heavy noise, which is where the hard steps are."""
    return usdm.stratified_times(len(x), torch.default_generator).sqrt()[:, None].to(DEVICE)


def with_noise(x: Tensor, clue: Tensor, alpha: Tensor) -> Tensor:
    """Add uniform noise: a cell that is no clue survives with probability alpha."""
    kept = clue | (torch.rand(x.shape, device=DEVICE) < alpha)
    return torch.where(kept, x, torch.randint_like(x, K))


def ar_loss(net: Solver, x: Tensor, clue: Tensor) -> Tensor:
    """Show the grid up to some cell, in reading order, and guess the cells that follow."""
    written = torch.randint(81, (len(x), 1), device=DEVICE)
    hidden = ~clue & (torch.arange(81, device=DEVICE) >= written)
    logits = net(x.masked_fill(hidden, BLANK), clue)
    return F.cross_entropy(logits[hidden], x[hidden])


def masked_loss(net: Solver, x: Tensor, clue: Tensor) -> Tensor:
    hidden = ~clue & (torch.rand(x.shape, device=DEVICE) < noise_level(x))
    logits = net(x.masked_fill(hidden, BLANK), clue)
    return F.cross_entropy(logits[hidden], x[hidden])


def uniform_loss(net: Solver, x: Tensor, clue: Tensor, ctr_lambda: float = 0) -> Tensor:
    alpha, dalpha = usdm.log_linear(noise_level(x))
    z = with_noise(x, clue, alpha)
    logits = net(z, clue, alpha)
    loss = usdm.duo_loss(logits, x, z, alpha, dalpha) + ctr_lambda * ctr_reg.penalty(logits, x, z)
    return loss[~clue].mean()


def ctr_reg_loss(net: Solver, x: Tensor, clue: Tensor) -> Tensor:
    return uniform_loss(net, x, clue, CTR_LAMBDA)


def self_conditioned_loss(net: Solver, x: Tensor, clue: Tensor) -> Tensor:
    """DiffusionGemma's: plain cross-entropy, and half of the grids are shown a first guess."""
    z = with_noise(x, clue, 1 - noise_level(x))
    p = torch.zeros(*x.shape, K, device=DEVICE)
    with torch.no_grad():
        p[::2] = net(z[::2], clue[::2]).softmax(-1)
    return F.cross_entropy(net(z, clue, p=p)[~clue], x[~clue])


# 4. The samplers. Each takes puzzles (B, 81), and yields the grids after every step.


def left_to_right(net: Solver, puzzles: Tensor) -> Iterator[Tensor]:
    """Write the likeliest digit in each blank, in reading order."""
    clue = puzzles != BLANK
    z = puzzles
    for cell in range(81):
        z = z.clone()
        rows = ~clue[:, cell]
        if rows.any():
            z[rows, cell] = net(z[rows], clue[rows])[:, cell].argmax(-1)
        yield z


def surest_first(net: Solver, puzzles: Tensor) -> Iterator[Tensor]:
    """Fill the blanks that the network is surest of. A digit, once written, stays."""
    clue = puzzles != BLANK
    z = puzzles
    while (z == BLANK).any():
        z = z.clone()
        rows = (z == BLANK).any(1)
        logits = net(z[rows], clue[rows])
        sureness = confidence.top_probability(logits)
        entropy = confidence.entropy(logits)
        chosen = confidence.within_bound(entropy, z[rows] == BLANK, MASKED_BOUND, sureness)
        z[rows] = torch.where(chosen, logits.argmax(-1), z[rows])
        yield z


def choosing_afresh(net: Solver, puzzles: Tensor, self_conditioned: bool) -> Iterator[Tensor]:
    """DiffusionGemma's sampler. It decides each cell again at every step, and so can undo."""
    bound = SELF_CONDITIONED_BOUND if self_conditioned else UNIFORM_BOUND
    clue = puzzles != BLANK
    z = with_noise(puzzles, clue, alpha=torch.zeros((), device=DEVICE))
    p = torch.zeros(*z.shape, K, device=DEVICE)
    best = puzzles.clone()  # the argmax of the latest step, which is the answer
    shown = puzzles.clone()  # the accepted cells alone, for the picture
    rows = torch.arange(len(z), device=DEVICE)  # the puzzles that are not finished
    for step in range(MAX_PASSES):
        temperature = 0.8 - 0.4 * step / MAX_PASSES
        if self_conditioned:
            logits = net(z[rows], clue[rows], p=p[rows]) / temperature
            p[rows] = logits.softmax(-1)  # the next step reads this guess
        else:
            alpha = torch.full((len(rows), 1), UNIFORM_ALPHA, device=DEVICE)
            logits = net(z[rows], clue[rows], alpha) / temperature

        # Keep the surest draws, and put fresh noise in every other cell.
        entropy = confidence.entropy(logits).masked_fill(clue[rows], 0)
        accepted = confidence.within_bound(entropy, ~clue[rows], bound)
        drawn = torch.distributions.Categorical(logits=logits).sample()
        shown[rows] = torch.where(accepted, drawn, puzzles[rows])
        z[rows] = torch.where(shown[rows] == BLANK, torch.randint_like(drawn, K), shown[rows])

        # A puzzle is finished when the argmax stands still and the network is sure of it.
        argmax = torch.where(clue[rows], puzzles[rows], logits.argmax(-1))
        finished = (argmax == best[rows]).all(1) & (entropy.mean(1) < 0.005)
        best[rows] = argmax
        rows = rows[~finished]
        if len(rows) == 0:
            break
        yield shown.clone()
    yield best


METHODS = {
    "ar": (ar_loss, left_to_right),
    "masked": (masked_loss, surest_first),
    "uniform": (uniform_loss, partial(choosing_afresh, self_conditioned=False)),
    "ctr_reg": (ctr_reg_loss, partial(choosing_afresh, self_conditioned=False)),
    "self_conditioned": (self_conditioned_loss, partial(choosing_afresh, self_conditioned=True)),
}


# 5. Training, for a fixed time. A method with a cheaper step takes more of them.


def train(method: str, seconds: float) -> Solver:
    """Train a new network with one method's loss, for this many seconds of CPU time."""
    grids = torch.tensor([game.full_grid() for _ in range(GRIDS)])
    loss_of, _ = METHODS[method]
    net = Solver().to(DEVICE)

    # Muon trains the blocks' matrices, and Adam everything else.
    matrices = []
    for block in net.blocks:
        matrices += [layer.weight for layer in (block.send, block.receive, block.up, block.down)]
    others = [parameter for parameter in net.parameters() if parameter not in set(matrices)]
    adam = torch.optim.Adam(others, ADAM_LR, betas=(0.9, 0.99), fused=True)
    muon = optim.Muon(matrices, MUON_LR)

    began = time.process_time()
    step = 0
    with tqdm(total=round(seconds), desc=f"training {method}", unit="s", disable=None) as bar:
        while time.process_time() - began < seconds:
            step += 1
            progress = (time.process_time() - began) / seconds
            rate = min(1, step / 20, (1 - progress) / 0.6)  # warm up, hold, then fall to 0
            loss = loss_of(net, *training_batch(grids))
            loss.backward()
            nn.utils.clip_grad_norm_(net.parameters(), 1.0)
            optim.step([adam, muon], lr_scale=rate)
            bar.set_postfix_str(f"step {step}, loss {loss.item():.3f}", refresh=False)
            bar.update(round(progress * seconds) - bar.n)
    return net.requires_grad_(False)


# 6. The experiment.


def solve(net: Solver, method: str, puzzles: list[list[int]]) -> tuple[Tensor, float]:
    """Return every puzzle's grid after every step, (N, steps + 1, 81), and the mean passes."""
    _, sampler = METHODS[method]
    start = torch.tensor(puzzles, device=DEVICE)
    net.passes = 0
    histories = torch.stack([start, *sampler(net, start)], 1).cpu()
    return histories, net.passes / len(puzzles)


def main() -> None:
    """Read the flags, train, solve the puzzles, and report."""
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--method", choices=METHODS, default="self_conditioned")
    parser.add_argument("--puzzles", help="a file with one puzzle a line; by default 100 new ones")
    parser.add_argument("--out", help="a new file for the answers; a wrong one is marked")
    parser.add_argument("--gif", help="a new .gif file for one puzzle being solved; needs Pillow")
    parser.add_argument("--seconds", type=float, default=300, help="how long to train")
    parser.add_argument("--seed", type=int, default=0)
    flags = parser.parse_args()

    # Check everything that can go wrong before the minutes of training.
    for name in flags.out, flags.gif:
        if name and (Path(name).exists() or not Path(name).parent.is_dir()):
            sys.exit(f"error: cannot make {name}: give a new file, in a folder that exists")
    if flags.gif and (not flags.gif.endswith(".gif") or not importlib.util.find_spec("PIL")):
        sys.exit("error: --gif needs a name that ends in .gif, and `pip install pillow`")
    torch.set_num_threads(1)  # the network is too small to gain from more
    torch.set_flush_denormal(True)  # a CPU is very slow with numbers under 1e-38
    torch.manual_seed(flags.seed)
    random.seed(flags.seed)
    if flags.puzzles:
        puzzles = game.read_puzzles(flags.puzzles)
    else:
        puzzles = [game.new_puzzle() for _ in range(100)]

    net = train(flags.method, flags.seconds)
    histories, passes = solve(net, flags.method, puzzles)

    # A grid counts only if it keeps the clues and the rules.
    answers = histories[:, -1].tolist()
    solved = [index for index, puzzle in enumerate(puzzles) if game.solves(answers[index], puzzle)]
    print(f"{flags.method} solved {len(solved)} of {len(puzzles)} puzzles", end=" ")
    print(f"({len(solved) / len(puzzles):.1%}), in {passes:.1f} network passes each\n")
    if flags.out:
        lines = ""
        for index, answer in enumerate(answers):
            lines += game.as_text(answer) + ("\n" if index in solved else " wrong\n")
        files.write_text(Path(flags.out), lines)

    # Draw the first solved puzzle in which a digit was taken back, if there is one.
    interesting = (index for index in solved if game.taken_back(histories[index].tolist())[-1])
    index = next(interesting, solved[0] if solved else 0)
    history = [grid for grid, _ in groupby(histories[index].tolist())]  # without idle steps
    print(f"Puzzle {index + 1}, {'solved' if index in solved else 'not solved'}.", end=" ")
    print("A star marks a cell whose first digit was taken back.")
    game.print_history(history)
    if flags.gif:
        game.save_gif(flags.gif, history + history[-1:])


if __name__ == "__main__":
    cli.run(main)  # this reports a full disk, or the like, in one line
