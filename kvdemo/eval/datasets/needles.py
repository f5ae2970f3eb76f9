"""Generated retrieval tasks: a fact, or several, hidden in filler."""

import itertools
import random
from collections.abc import Callable, Sequence

from kvdemo.eval.datasets.case import Case

KINDS = ("one fact", "several facts")
DEPTHS = (0.1, 0.35, 0.65, 0.9)
LENGTHS = (300, 600)
DISTRACTORS = 3

_WHO = (
    "The night porter, A visiting botanist, The ferry captain, An old cartographer, The choir master, A young "
    "apprentice, The harbour clerk, A travelling tailor, The school cook, A retired judge, The station master"
).split(", ")
_DID = (
    "swept the long corridor, repaired a broken shutter, sorted the morning letters, watered the tomato plants, "
    "sketched the distant hills, polished the brass railings, counted the empty crates, read the weekly paper, "
    "carried firewood to the shed, painted the garden fence, tuned the upright piano, fed the stray cats"
).split(", ")
_WHEN = (
    "before breakfast, while the rain fell, as the market closed, during a quiet afternoon, after the bells had rung, "
    "late in the evening, on a windy morning, as the tide went out, without any hurry"
).split(", ")
_WORDS = "walnut lantern saffron compass velvet juniper anchor pepper marble falcon cinnamon harvest glacier".split()
_NAMES = "Barnaby Clementine Ignatius Matilda Percival Rosalind Thaddeus Winifred Leopold Cordelia".split()
# What a fact is about, what it can be of, and how its value is drawn.
_FACTS: list[tuple[str, list[str], Callable[[random.Random], str]]] = [
    ("code for the", ["north gate", "iron safe", "wine store", "tool shed"], lambda rng: str(rng.randint(1000, 9999))),
    ("password for the", ["archive", "boathouse", "observatory", "laundry"], lambda rng: rng.choice(_WORDS)),
    ("name of the", ["grey donkey", "pet raven", "oldest goat", "guard dog"], lambda rng: rng.choice(_NAMES)),
]


def generate(
    count: int,
    seed: int,
    measure: Callable[[str], int],
    lengths: Sequence[int] = LENGTHS,
    depths: Sequence[float] = DEPTHS,
) -> list[Case]:
    """Cycle through depths, kinds and lengths. `measure` counts a text's tokens."""
    cells = itertools.cycle(itertools.product(lengths, KINDS, depths))
    return [_case(random.Random(f"{seed}/{index}"), measure, *next(cells)) for index in range(count)]


def _case(rng: random.Random, measure: Callable[[str], int], length: int, kind: str, depth: float) -> Case:
    topics = rng.sample(
        [(f"{about} {thing}", draw) for about, things, draw in _FACTS for thing in things], 1 + DISTRACTORS
    )
    topic, answer = topics[0][0], topics[0][1](rng)
    others = []
    for other, draw in topics[1:] if kind == "several facts" else []:
        while (value := draw(rng)) == answer:
            pass
        others.append(f"The {other} is {value}.")
    fact, sentences = f"The {topic} is {answer}.", []
    room = length - measure(" ".join([fact, *others]))
    while room > 0:
        sentences.append(f"{rng.choice(_WHO)} {rng.choice(_DID)} {rng.choice(_WHEN)}.")
        room -= measure(" " + sentences[-1])
    for other in others:
        sentences.insert(rng.randint(0, len(sentences)), other)
    sentences.insert(round(depth * len(sentences)), fact)
    return Case(" ".join(sentences), f"What is the {topic}?", (answer,), f"The {topic} is", kind, depth, length)
