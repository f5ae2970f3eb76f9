"""Deep-Thinking on labelled examples: what each step does to the cache, the labels and the accuracy."""

import random
from collections.abc import Iterator
from dataclasses import dataclass, field
from importlib import resources
from statistics import fmean

import torch
from torch import Tensor

from kvdemo.engine.controls import Controls
from kvdemo.engine.prompt import Job, prepare
from kvdemo.engine.reader import ContextReader
from kvdemo.errors import RequestError, brief
from kvdemo.files.table import parse_table
from kvdemo.models.model import Model
from kvdemo.request import Lane, Request
from kvdemo.strategies.base import KV
from kvdemo.strategies.deep_thinking import DeepThinking
from kvdemo.studies.metrics import wilson
from kvdemo.studies.shared_context import SharedContext

MAX_LABELS = 10
MAX_EXAMPLES = 1000
TOKENS_AT_ONCE = 512
_SENTIMENT = {"0": "negative", "1": "positive"}


@dataclass(frozen=True)
class Example:
    text: str
    label: str


@dataclass(frozen=True)
class Study:
    """Tokenised and checked. It pickles."""

    job: Job  # the demonstrations are its context
    lane: Lane
    labels: list[str]
    label_ids: list[list[int]]
    queries: list[list[int]]
    truth: list[int]


@dataclass
class Thought:
    """The state after one step. One half of the examples chooses the best step, and the other reports it."""

    step: int
    norms: dict[str, list[float]]
    probabilities: dict[str, float]  # per label, averaged over the examples
    accuracy: float
    choosing: float
    reporting: float
    logprobs: list[list[float]] = field(repr=False)  # [example][label]


def parse_examples(text: str, name: object) -> list[Example]:
    """Labels 0 and 1 are read as negative and positive, as in SST-2."""
    rows = parse_table(text, name, {"text": ["text", "sentence", "review"], "label": ["label", "sentiment"]})
    names = _SENTIMENT if {row["label"] for row in rows} == set(_SENTIMENT) else {}
    spellings: dict[str, str] = {}
    return [
        Example(row["text"], names.get(row["label"]) or spellings.setdefault(row["label"].lower(), row["label"]))
        for row in rows
    ]


def built_in_examples() -> list[Example]:
    """Short fictional reviews, model-written and model-labelled."""
    return parse_examples((resources.files("kvdemo") / "data/reviews.csv").read_text("utf-8"), "reviews.csv")


def design(model: Model, examples: list[Example], lane: Lane, seed: int = 0, demonstrations: str = "") -> Study:
    """Unless `demonstrations` gives their text, one example per label is drawn, and left out of the test."""
    labels = sorted({example.label for example in examples})
    if not 2 <= len(labels) <= MAX_LABELS:
        raise RequestError(f"The examples need 2 to {MAX_LABELS} labels, not {len(labels)}: {brief(labels)}.")
    if not demonstrations:
        rng = random.Random(seed)
        shown = [rng.choice([example for example in examples if example.label == label]) for label in labels]
        rng.shuffle(shown)
        demonstrations = "".join(f"Review: {example.text}\nSentiment: {example.label}\n\n" for example in shown)
        examples = [example for example in examples if example not in shown]
    if not 2 <= len(examples) <= MAX_EXAMPLES:
        raise RequestError(
            f"The test needs 2 to {MAX_EXAMPLES:,} examples besides the demonstrations, not {len(examples):,}."
        )
    encode = model.tokenizer.encode
    queries = [encode(f"Review: {example.text}\nSentiment:", literal=True) for example in examples]
    label_ids = [encode(f" {label}", literal=True) for label in labels]
    request = Request(
        context_ids=encode(demonstrations, literal=True),
        question_ids=max(queries, key=len),
        max_new_tokens=max(map(len, label_ids)),
        lanes=[lane],
    )
    return Study(prepare(model, request), lane, labels, label_ids, queries, [labels.index(e.label) for e in examples])


@torch.inference_mode()
def think(model: Model, study: Study, controls: Controls) -> Iterator[Thought]:
    strategy = study.lane.build()
    assert isinstance(strategy, DeepThinking)
    shared = SharedContext(model, study.job, [], controls)
    list(shared.read())
    choosing, reporting = halves(study.truth)
    for step, (cache, norms) in enumerate(strategy.think(shared.reader), 1):
        scores = _label_scores(model, shared.reader, cache, study)
        right = [guess == truth for guess, truth in zip(scores.argmax(1).tolist(), study.truth, strict=True)]
        probabilities = dict(zip(study.labels, scores.exp().mean(0).tolist(), strict=True))
        accuracies = fmean(right), fmean(right[row] for row in choosing), fmean(right[row] for row in reporting)
        yield Thought(step, norms, probabilities, *accuracies, scores.tolist())


def halves(truth: list[int]) -> tuple[list[int], list[int]]:
    """Deal the rows out label by label, so that both halves have the same mix whatever the file's order."""
    rows = sorted(range(len(truth)), key=truth.__getitem__)
    return rows[::2], rows[1::2]


def _label_scores(model: Model, reader: ContextReader, cache: list[KV], study: Study) -> Tensor:
    """[example, label]: summed log-probabilities. Labels that differ only in their last token share a pass."""
    stems = sorted({tuple(ids[:-1]) for ids in study.label_ids})
    scores = torch.zeros(len(study.queries), len(study.labels))
    size = max(1, TOKENS_AT_ONCE * len(study.queries) // sum(map(len, study.queries)))
    for stem in stems:
        for first in range(0, len(study.queries), size):
            sequences = [[*query, *stem] for query in study.queries[first : first + size]]
            hidden = reader.branches(sequences, cache)
            logits = model.decoder.logits(torch.cat([states[-len(stem) - 1 :] for states in hidden]))
            logprobs = logits.log_softmax(-1).unflatten(0, (len(sequences), -1))
            for column, ids in enumerate(study.label_ids):
                if tuple(ids[:-1]) == stem:
                    scores[first : first + size, column] = logprobs[:, range(len(ids)), ids].sum(1).cpu()
    return scores


def verdict(thoughts: list[Thought], examples: int) -> str:
    best, held_out = max(thoughts, key=lambda thought: thought.choosing), examples // 2
    low, high = wilson(round(best.reporting * held_out), held_out)
    return (
        f"Step {best.step} is best on the {examples - held_out} examples used for choosing ({best.choosing:.0%}). "
        f"On the other {held_out} it scores {best.reporting:.0%} (95% interval {low:.0%} to {high:.0%}), "
        f"against {thoughts[0].reporting:.0%} for plain few-shot prompting. The gain depends on the demonstrations."
    )
