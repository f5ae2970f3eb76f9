"""Probes: made-up turns that jump into the context as real questions do. They are made from the context alone.

Each asks with a question word and some words from near one place, and answers by quoting the context from that place
on. Together, their answers quote all of it.
"""

import random
from dataclasses import dataclass

QUESTION_WORDS = ("What", "Who", "When", "Where", "How many", "Which", "Why", "How", "What is", "What did", "What was")
PROBE_STRIDE, OVERLAP = 44, 2  # tokens between places, and quoted beyond the next place
ASKED = 9  # tokens of the context in a question
CHUNK_PROBES = 28  # the most that are read in one pass. The text that they quote is one chunk, which is fitted alone.
LEFT_OUT = 0.2
FEWEST = 12  # a short context is quoted several times over
# A model knows its chat template's opening by heart, and does not look at it when it quotes it from its start. So a few
# more probes start inside the opening, past the tokens that name the role.
ROLE, OPENING_STRIDE, MOST_OPENING = 4, 6, 3
LATEST = 256  # some probes start up to this long after the first question would, as later turns and long answers do
SOON = 1024  # tokens, for which new text leans much on what came before it

# The probes take turns at these ranges for how long after the newest token they start. A fit holds only for about the
# distances that it saw, since RoPE changes every logit with the distance.
Delays = tuple[tuple[int, int], ...]
ONGOING: Delays = ((0, 0), (0, SOON), (SOON // 2, SOON), (SOON, SOON + LATEST))  # for an answer or a chat


def before_questions(unread: int) -> Delays:
    """For a text of which so many tokens are still to come. Most probes start at its end."""
    return (0, min(unread, SOON)), (unread, unread), (unread, unread), (unread, unread + LATEST)


@dataclass(frozen=True)
class Probe:
    lead: int  # which question word
    asked: list[int]  # positions in the context
    quoted: list[int]
    delay: int


def make_probes(first: int, n: int, seed: int, delays: Delays, opening: int = 0, fewest: int = FEWEST) -> list[Probe]:
    """For the context's positions from `first` up to n. Those before `opening` are the chat template's own."""
    draw, length, text = random.Random(seed), n - first, max(first, min(opening, n - 1))

    def stretch(start: int, count: int) -> list[int]:
        start = max(0, min(start - first, length - count))
        return [first + (start + offset) % length for offset in range(count)]

    count, probes = max(fewest, -(-(n - text) // PROBE_STRIDE)), []
    inside = range(max(first, ROLE), text - ROLE, max(OPENING_STRIDE, text // MOST_OPENING))
    for number, place in enumerate([*(text + at * (n - text) // count for at in range(count)), *inside]):
        near = place + draw.randint(-4, PROBE_STRIDE - 6 if number < count else 0)
        # Half of the questions also hold a few words from elsewhere, so that they are no plain quotation.
        apart = stretch(near + draw.randint(-30, 30), draw.randint(2, 4)) if draw.random() < 0.5 else []
        words = stretch(near, round((ASKED - len(apart)) / (1 - LEFT_OUT)))
        words = [words[index] for index in sorted(draw.sample(range(len(words)), ASKED - len(apart)))]
        asked = apart + words if draw.random() < 0.5 else words + apart
        delay = draw.randint(*delays[number % len(delays)])
        probes.append(Probe(draw.randrange(len(QUESTION_WORDS)), asked, stretch(place, PROBE_STRIDE + OVERLAP), delay))
    return sorted(probes, key=lambda probe: probe.quoted[0])


def probe_tokens(n: int) -> int:
    """About how many tokens the probes of a context have, with a chat template's close."""
    return (max(FEWEST, n // PROBE_STRIDE + 1) + MOST_OPENING) * (ASKED + PROBE_STRIDE + OVERLAP + 12)
