"""Score a run on its held-out rows and draw a sample, for the log and for the terminal."""

import torch

from families import Family, Model, mending
from families.uniform import Uniform
from harness import likelihood, sampling
from support import head, runtime
from support.files import Row
from support.flags import Flags
from support.text import pairs
from support.text.rows import HeldOut

FINAL_DRAWS = 8  # of noise for each row, at the end of a run; on the way there is one


def validate(model: Model, ema: Model, held_out: HeldOut, step: int) -> Row:
    """Evaluate the EMA weights and draw from them. Also log the loss of the raw weights."""
    config = model.config
    ema.load_state_dict(head.own_parameters(model), strict=False)
    row = scores(ema, held_out, step, draws=FINAL_DRAWS if step == config.max_steps else 1)
    if isinstance(ema, Uniform):
        row["clean_acc"] = clean_accuracy(ema, held_out)

    with runtime.eager(model):  # these shapes are not worth compiling
        row["val_loss_raw"] = scores(model.eval(), held_out, step, draws=1)["val_loss"]
    model.train()

    if config.source_column:
        return row | answers(ema, held_out)
    s = ema.sampler(num_samples=1, **quick_flags(ema))
    (sample,) = sampling.samples(ema, s, label="")
    return row | {"sample": sample.text}


def scores(model: Model, held_out: HeldOut, step: int, draws: int) -> Row:
    """Return the loss on held-out rows and, for a token model, the bound on their likelihood."""
    if not isinstance(model, Family):
        return {"val_loss": training_loss(model, held_out)}
    nats = likelihood.held_out_nll(model, held_out, draws, seed=(model.config.seed, step))
    if model.trains_on_its_bound():
        val_loss = float(nats.sum() / (~held_out.seen).sum())
    else:
        val_loss = training_loss(model, held_out) / float((~held_out.seen).float().mean())
    return {"val_loss": val_loss} | likelihood.per_token_and_byte(nats, held_out)


@torch.no_grad()
def training_loss(model: Model, held_out: HeldOut) -> float:
    """Compute the loss as a training step does, but always under the same noise."""
    batch = held_out.batch
    if held_out.seen.any():  # only text has such tokens, and only pairs have given ones
        batch = batch._replace(given=held_out.seen)
    noisy = model.corrupt(batch.x, batch.mask, 0)
    if batch.given is not None:
        noisy = model.keep_clean(noisy, batch)

    total = 0.0
    most_rows = model.config.micro_batch
    for share, part in runtime.micro_batches(noisy, len(batch.x), most_rows, model.device, 1):
        with runtime.autocast(model.device, model.precision):
            total += share * float(model(part)["loss"])
    return total


def clean_accuracy(model: Uniform, held_out: HeldOut) -> float:
    """Measure what CTR-Reg is for: the share of clean tokens that a greedy step keeps."""
    x, mask, given = held_out.batch
    z = mending.damage(x, 0.2, model.config.vocab_size, runtime.seeded(0, 0.2))
    counted = (z == x) & ~held_out.seen
    if given is None:
        counted[:, 0] = counted[:, -1] = False  # the frame
    else:
        z = torch.where(given, x, z)
        counted &= mask & ~given
    is_right = mending.guess(model, z, 0.2) == x
    return float(is_right[counted].sum() / counted.sum().clamp(min=1))


def quick_flags(model: Model) -> Flags:
    """Cut the sampler short at the paper's size on a CPU, where each step takes seconds."""
    is_slow = model.config.preset == "paper" and model.device.type == "cpu"
    has_steps = not (isinstance(model, Family) and model.EXACT)
    return {"steps": 4} if is_slow and has_steps else {}


def answers(model: Model, held_out: HeldOut) -> Row:
    """Answer the held-out questions, and count the answers that are exactly right."""
    x, _, given = held_out.batch
    assert given is not None
    tokenizer = model.tokenizer
    questions = []
    for row, is_given in zip(x.tolist(), given.tolist()):
        before_the_answer = row[: is_given.index(False)]
        questions.append([token for token in before_the_answer if token != tokenizer.eos])

    s = model.sampler(prompt=questions, batch_size=model.config.micro_batch, **quick_flags(model))
    written = [sample.text for sample in sampling.samples(model, s, label="")]
    right = 0
    for answer, reference in zip(written, held_out.references):
        right += pairs.is_exact(answer, reference, tokenizer)
    return {
        "exact": right / len(written),
        "questions": len(written),
        "source": tokenizer.decode(questions[0]),
        "sample": written[0],
        "reference": held_out.references[0],
    }


def bound_in_words(row: Row) -> str:
    """Write a row's likelihood bound in bits per byte, with its interval if it has one."""
    words = f"{row['bits_per_byte']:.3f} bits per byte"
    if row.get("bits_per_byte_ci"):
        low, high = row["bits_per_byte_ci"]
        words += f" (95%: {low:.3f} to {high:.3f})"
    return words


def report(row: Row) -> str:
    """Describe a validation in a few lines."""

    def on_one_line(text: str) -> str:
        return " ".join(text.split())[:300]

    figures = f"step {row['step']}: val_loss {row['val_loss']:.4g}"
    if "bits_per_byte" in row:
        figures += f", nelbo_ppl {row['nelbo_ppl']:.4g}, {bound_in_words(row)}"
    lines = [figures]
    if "exact" in row:
        lines.append(f"  exact match on {row['questions']} unseen questions: {row['exact']:.1%}")
        lines.append(f"  question:  {on_one_line(row['source'])}")
        lines.append(f"  answer:    {on_one_line(row['sample'])}")
        lines.append(f"  reference: {on_one_line(row['reference'])}")
    else:
        if "clean_acc" in row:
            lines.append(f"  keeps {row['clean_acc']:.1%} of clean tokens when 20% are corrupted")
        lines.append(f"  sample: {on_one_line(row['sample'])}")
    return "\n".join(lines)
