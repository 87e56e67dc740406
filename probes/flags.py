"""Which flags each probe reads. A probe that is not listed takes them all."""

from typing import Any

from nanodlm.cli import say

MODEL = "ckpt device precision compile batch_size seed"
DATA = "data text_column max_docs"
UNIFORM = f"{MODEL} num_samples temperature top_p prompt repair damage keep_bonus"
FLOW = f"{MODEL} num_samples steps guidance churn noise_scale"
DIRECTION = "direction direction_samples"
ACE = f"ace_lambda ace_scale {DIRECTION}"
SCORES = f"{DATA} scorer n bar"
QUALITY = "words metrics cola_model"
READS = {
    "corruption": f"{MODEL} {DATA} eval_size sweep keep_bonus",
    "nelbo": f"{MODEL} {DATA} eval_size",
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
}
# Scripts written for the first release give these to every probe, so they get a note, not an error.
SHARED = f"{DATA} ckpt device precision compile num_samples steps eval_size scorer bar"
SHARED += " keep_bonus direction_samples sweep"


def check(name: str, flags: dict[str, Any]) -> None:
    unread = flags.keys() - {"out_dir", *READS[name].split()} if name in READS else set()
    if refused := unread - set(SHARED.split()):
        raise ValueError(f"--{min(refused)} has no effect on {name}: drop it")
    if "cola_model" in flags and not {"cola", "all"} & set(flags.get("metrics", "").split(",")):
        raise ValueError("--cola_model has no effect without --metrics=cola: add that")
    if name == "score" and "max_docs" in flags and not flags.get("data"):
        raise ValueError("--max_docs limits the real text: add --data, or drop it")
    if unread:
        say(f"note: {name} does not use --{', --'.join(sorted(unread))}")
