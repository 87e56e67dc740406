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
CHOICES = {kind: [w.replace("_", " ") for w in words.split()] for kind, words in WORDS.items()}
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
    habit = chance.betavariate(*HABIT)
    earlier = defaultdict[str, list[str]](list)

    def choose(kind: str) -> str:
        reuse = earlier[kind] and chance.random() < habit
        earlier[kind].append(chance.choice(earlier[kind] if reuse else CHOICES[kind]))
        return earlier[kind][-1]

    parts: list[str] = []
    while len(parts) < LENGTH:
        sentence = SLOT.sub(lambda slot: choose(slot[1]), choose("form"))
        parts += re.findall(r" \w+|[,.]", f" {sentence[0].upper()}{sentence[1:]}")
    return "".join(parts[:LENGTH]).strip(" ,.") + "..."


@functools.cache
def stories(count: int = 4000, seed: int = 0) -> list[str]:
    chance = random.Random(seed)
    return [story(chance) for _ in range(count)]


def grammatical(text: str) -> list[bool]:
    """For each finished sentence, whether the language holds it. The check is exact."""
    forms = "|".join(CHOICES["form"]).replace(".", r"\.")
    form = re.compile(SLOT.sub(lambda slot: f"(?:{'|'.join(CHOICES[slot[1]])})", forms))
    sentences = re.findall(r"\s*([^.]*\.)", text.strip().removesuffix("..."))
    matches = (form.fullmatch(re.sub("^The", "the", sentence)) for sentence in sentences)
    return [bool(match) and s[0].isupper() for s, match in zip(sentences, matches)]
