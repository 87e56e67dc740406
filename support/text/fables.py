"""A toy language, small enough for a laptop to learn, whose stories repeat by design.

Each story has a habit: the chance that a slot reuses one of the story's earlier choices of its
kind. Most habits are weak and a few are strong, so some stories repeat much more than others, as
real documents do. That spread is what gives a flow one direction for repetition.
"""

import functools
import random
import re
from collections import defaultdict

LENGTH = 94  # words and marks. Each is one T5 token, so with "..." and the end a story fills 96.
HABIT = 1.0, 2.4  # the parameters of its Beta distribution

LOOKS = """old young little tall proud clever brave gentle wise silly poor rich
    quiet noisy shy bold white golden wild humble"""
CREATURES = """dog cat horse bear queen rabbit mouse duck goat sheep snake spider
    whale dragon giant farmer witch knight monkey turtle prince shepherd goose wizard"""
WORDS = {
    "met": "met followed helped fed warned watched visited called carried trusted forgot joined",
    "sang": "laughed sang left fled disappeared stopped fell played agreed spoke won worked",
    "glad": "happy sad hungry tired afraid angry cold lonely curious jealous glad ashamed bored",
    "found": "found lost stole bought dropped kept sold wanted",
    "key": "key coin crown pearl feather lantern basket cake map drum bell boat candle mirror",
    "mill": "river forest mill castle village bridge garden market mountain lake tower cave barn",
    "when": "One_day, At_dawn, That_night, Next_morning, Meanwhile, Later, In_spring, Finally,",
}
CHOICES = {}  # a slot's name -> what may fill it
for kind, words in WORDS.items():
    CHOICES[kind] = [word.replace("_", " ") for word in words.split()]
CHOICES["who"] = [f"the {look} {one}" for look in LOOKS.split() for one in CREATURES.split()]
CHOICES["form"] = [
    "{when} {who} {met} {who}.",
    "{when} {who} {found} the {key}.",
    "{who} was {glad}, so {who} {sang}.",
    "{who} {sang} because {who} was {glad}.",
    "{who} {found} the {key} near the {mill}.",
    "{who} gave {who} the {key}.",
    "{who} {met} {who} at the {mill}.",
    "But {who} {sang}.",
]
SLOT = re.compile(r"\{(\w+)\}")


def story(chance: random.Random) -> str:
    """Write one story, by filling the slots of one sentence form after another."""
    habit = chance.betavariate(*HABIT)
    earlier: dict[str, list[str]] = defaultdict(list)

    def choose(kind: str) -> str:
        if earlier[kind] and chance.random() < habit:
            choice = chance.choice(earlier[kind])
        else:
            choice = chance.choice(CHOICES[kind])
        earlier[kind].append(choice)
        return choice

    parts: list[str] = []
    while len(parts) < LENGTH:
        sentence = SLOT.sub(lambda slot: choose(slot[1]), choose("form"))
        capitalised = sentence[0].upper() + sentence[1:]
        parts += re.findall(r" \w+|[,.]", f" {capitalised}")
    return "".join(parts[:LENGTH]).strip(" ,.") + "..."


@functools.cache
def stories(count: int = 4000, seed: int = 0) -> list[str]:
    chance = random.Random(seed)
    return [story(chance) for _ in range(count)]


def grammatical(text: str) -> list[bool]:
    """Tell for each finished sentence whether the language holds it. The check is exact."""
    forms = "|".join(CHOICES["form"]).replace(".", r"\.")
    grammar = re.compile(SLOT.sub(lambda slot: f"(?:{'|'.join(CHOICES[slot[1]])})", forms))
    verdicts = []
    for sentence in re.findall(r"\s*([^.]*\.)", text.strip().removesuffix("...")):
        matches = grammar.fullmatch(re.sub("^The", "the", sentence)) is not None
        verdicts.append(matches and sentence[0].isupper())
    return verdicts
