"""Score a run on its held-out rows and draw a sample, for the log and for the terminal."""

from contextlib import nullcontext

import torch

from families import Family, Model, sampling
from harness.run import Run
from support.files import Row
from support.flags import Flags
from support.text.prompts import until_end
from support.text.rows import Batch, HeldOut

FINAL_DRAWS = 8  # of noise for each row, at the end of a run; on the way there is one


def validate(run: Run, held_out: HeldOut, step: int) -> Row:
    """Evaluate the EMA weights and draw from them. Also log the loss of the raw weights."""
    ema = run.ema
    ema.load_state_dict(run.model.own_parameters(), strict=False)
    row = ema.evaluate(held_out, step, draws=FINAL_DRAWS if step == run.config.max_steps else 1)

    # These shapes are not worth compiling.
    with torch.compiler.set_stance("force_eager") if run.model.compiled else nullcontext():
        row["val_loss_raw"] = run.model.eval().val_loss(held_out.batch, step)
    run.model.train()

    if run.config.source_column:
        return row | answers(ema, held_out.batch)
    s = ema.sampler(num_samples=1, **quick_flags(ema))
    (sample,) = sampling.samples(ema, s, label="")
    return row | {"sample": sample.text}


def quick_flags(model: Model) -> Flags:
    """Cut the sampler short at the paper's size on a CPU, where each step takes seconds."""
    is_slow = model.config.preset == "paper" and model.device.type == "cpu"
    has_steps = not (isinstance(model, Family) and model.EXACT)
    return {"steps": 4} if is_slow and has_steps else {}


def answers(model: Model, batch: Batch) -> Row:
    """Answer the held-out questions, and count the answers that are exactly right."""
    assert batch.given is not None
    tokenizer = model.tokenizer
    questions = []
    references = []
    for row, given in zip(batch.x.tolist(), batch.given.tolist()):
        start = given.index(False)
        questions.append([token for token in row[:start] if token != tokenizer.eos])
        references.append(tokenizer.decode(until_end(row[start:], tokenizer.eos)).strip())

    s = model.sampler(prompt=questions, batch_size=model.config.micro_batch, **quick_flags(model))
    written = [sample.text.strip() for sample in sampling.samples(model, s, label="")]
    right = sum(text == reference for text, reference in zip(written, references))
    return {
        "exact": right / len(written),
        "questions": len(written),
        "source": tokenizer.decode(questions[0]),
        "sample": written[0],
        "reference": references[0],
    }


def report(row: Row) -> str:
    """Describe a validation in a few lines."""

    def on_one_line(text: str) -> str:
        return " ".join(text.split())[:300]

    figures = f"step {row['step']}: val_loss {row['val_loss']:.4g}"
    if "bits_per_byte" in row:
        figures += f", nelbo_ppl {row['nelbo_ppl']:.4g}, {row['bits_per_byte']:.3f} bits per byte"
    if row.get("bits_per_byte_ci"):
        low, high = row["bits_per_byte_ci"]
        figures += f" (95%: {low:.3f} to {high:.3f})"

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
