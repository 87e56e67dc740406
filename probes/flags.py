"""Which flags each probe reads. A probe that is not listed takes them all."""

from typing import Any

from nanodlm.cli import say

MODEL = "ckpt device precision compile batch_size seed"
DATA = "data text_column max_docs"
SHARED = f"{MODEL} {DATA}"
UNIFORM = f"{MODEL} num_samples temperature top_p prompt polish keep_bonus"
FLOW = f"{MODEL} num_samples steps guidance churn noise_scale"
DIRECTION = "direction direction_samples"
ACE = f"ace_lambda ace_scale {DIRECTION}"
SCORES = f"{DATA} scorer n bar"
QUALITY = "words metrics cola_model"
READS = {
    "corruption": f"{SHARED} eval_size sweep keep_bonus",
    "nelbo": f"{SHARED} eval_size",
    "transitions": "sweep",
    "markov": "sweep seed",
    "encoder": f"ckpt device precision compile seed {DATA} {DIRECTION}",
    "churn": f"{UNIFORM} steps greedy_steps",
    "frontier": f"{UNIFORM} {SCORES} steps sweep",
    "budgets": f"{UNIFORM} {SCORES} greedy_steps sweep",
    "mauve": f"{UNIFORM} {SCORES} steps sweep",
    "steer": f"{FLOW} {ACE} {SCORES} {QUALITY}",
    "window": f"{FLOW} {DIRECTION} {SCORES} {QUALITY} ace_scale sweep",
    "strength": f"{FLOW} {SCORES} sweep",
    "directions": f"{FLOW} {ACE} {SCORES} sweep",
    **dict.fromkeys(["controls", "search", "clean", "transfer"], f"{FLOW} {ACE} {SCORES}"),
    "task": f"{FLOW} ace_lambda ace_scale direction sources source_column text_column cfg",
    "basin": f"{FLOW} {ACE}",
    "drift": f"{FLOW} {ACE}",
    "spectrum": f"{FLOW} {DIRECTION} sweep",
    "anatomy": f"{FLOW} direction_samples",
    "reward": f"{FLOW} {ACE} scorer",
    "nonwords": f"{FLOW} {ACE} {DATA}",
    "score": f"{SCORES} {QUALITY} texts device precision",
    "curves": "ckpt",
    "samplers": f"{MODEL} {SCORES} num_samples steps",
    "compare": f"{MODEL} {SCORES} num_samples eval_size temperature top_p",
}


def check(name: str, flags: dict[str, Any]) -> set[str]:
    """Names the flags that the probe does not read, and gives them."""
    unread = flags.keys() - {"out_dir", *READS[name].split()} if name in READS else set()
    if not {"cola", "all"} & set(flags.get("metrics", "").split(",")):
        unread |= flags.keys() & {"cola_model"}
    if name == "score" and not flags.get("data"):  # it limits the real text
        unread |= flags.keys() & {"max_docs"}
    if name in ("task", "reward", "nonwords") and not flags.get("ace_lambda"):  # not steered
        unread |= flags.keys() & {"ace_scale", *DIRECTION.split()}
    if unread:
        say(f"note: {name} does not use --{', --'.join(sorted(unread))}")
    return unread
