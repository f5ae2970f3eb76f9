"""Deep-Thinking on labelled examples: what each step does to the cache, the labels and the accuracy."""

import random
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from importlib import resources
from statistics import fmean

import torch
from torch import Tensor

from kvdemo.engine.context_reader import ContextReader
from kvdemo.engine.controls import Controls
from kvdemo.engine.plan import Plan, resolve
from kvdemo.engine.shared_context import SharedContext
from kvdemo.errors import RequestError, brief
from kvdemo.io.table import Row, parse_table
from kvdemo.limits import MAX_TOKENS
from kvdemo.models.model import Model
from kvdemo.models.prompt import refuse_huge
from kvdemo.models.tokenizer import HubTokenizer, Tokenizer
from kvdemo.parts import KV
from kvdemo.schema.lane import Lane
from kvdemo.schema.request import Request
from kvdemo.steps import Steps
from kvdemo.strategies.deep_thinking import MomentumUpdate, Refinement

MAX_LABELS = 10
MAX_EXAMPLES = 1000
TOKENS_AT_ONCE = 512
SENTIMENT_PROMPT = "Review: {}\nSentiment:"
NEUTRAL_PROMPT = "Text: {}\nLabel:"
_SENTIMENT_NAMES = {"0": "negative", "1": "positive"}  # as in SST-2
_SENTIMENT_LABELS = {"0", "1", "negative", "neutral", "positive"}


@dataclass(frozen=True)
class Example:
    text: str
    label: str
    sentiment: bool = False  # the text is a review, and the label its sentiment


@dataclass(frozen=True)
class Study:
    """Tokenised and checked. It pickles."""

    plan: Plan  # the demonstrations are its context, and its one lane is Deep-Thinking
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
    """In sentiment data, labels 0 and 1 are read as negative and positive. Other data keeps its labels."""
    columns = {"text": ["text", "sentence", "review"], "label": ["label", "sentiment"]}
    neutral_columns = {"neutral_text": ["text"], "neutral_label": ["label"]}  # these show which headers were used
    rows = parse_table(text, name, columns | neutral_columns, optional=list(neutral_columns))
    sentiment = _is_sentiment(rows)
    names = _SENTIMENT_NAMES if sentiment and {row["label"] for row in rows} == set(_SENTIMENT_NAMES) else {}
    spellings: dict[str, str] = {}
    examples = []
    for row in rows:
        label = names.get(row["label"]) or spellings.setdefault(row["label"].lower(), row["label"])
        examples.append(Example(row["text"], label, sentiment))
    return examples


def _is_sentiment(rows: list[Row]) -> bool:
    """Whether the labels are headed `sentiment`, or the texts `review` or `sentence` with labels that fit."""
    if not any(row["neutral_label"] for row in rows):
        return True
    return all(not row["neutral_text"] and row["label"].lower() in _SENTIMENT_LABELS for row in rows)


def built_in_examples() -> list[Example]:
    """Short fictional reviews, model-written and model-labelled."""
    reviews = parse_examples((resources.files("kvdemo") / "data/reviews.csv").read_text("utf-8"), "reviews.csv")
    return [replace(review, sentiment=True) for review in reviews]


def design(model: Model, examples: list[Example], lane: Lane, seed: int = 0, demonstrations: str = "") -> Study:
    """Unless `demonstrations` gives their text, one example per label is drawn, and left out of the test."""
    labels = sorted({example.label for example in examples})
    if not 2 <= len(labels) <= MAX_LABELS:
        raise RequestError(f"The examples need 2 to {MAX_LABELS} labels, not {len(labels)}: {brief(labels)}.")
    prompt = SENTIMENT_PROMPT if all(example.sentiment for example in examples) else NEUTRAL_PROMPT
    if not demonstrations:
        rng = random.Random(seed)
        shown = [rng.choice([example for example in examples if example.label == label]) for label in labels]
        rng.shuffle(shown)
        demonstrations = "".join(f"{prompt.format(example.text)} {example.label}\n\n" for example in shown)
        examples = [example for example in examples if example not in shown]
    if not 2 <= len(examples) <= MAX_EXAMPLES:
        raise RequestError(
            f"The test needs 2 to {MAX_EXAMPLES:,} examples besides the demonstrations, not {len(examples):,}."
        )
    for label in sorted(set(labels) - {example.label for example in examples}):
        raise RequestError(
            f"The only example of the label {brief(label)} is its demonstration, so none tests it. Add one."
        )
    encode = model.tokenizer.encode
    refuse_huge(model, "text of the demonstrations", demonstrations, min(model.max_positions, MAX_TOKENS))
    for example in examples:
        refuse_huge(model, "example", example.text + example.label, min(model.max_positions, MAX_TOKENS))
    queries = [encode(prompt.format(example.text), literal=True) for example in examples]
    label_ids = [encode(f" {label}", literal=True) for label in labels]
    request = Request(
        context_ids=_bos(model.tokenizer) + encode(demonstrations, literal=True),
        question_ids=max(queries, key=len),
        max_new_tokens=max(map(len, label_ids)),
        lanes=[lane],
    )
    return Study(resolve(model, request), labels, label_ids, queries, [labels.index(e.label) for e in examples])


def _bos(tokenizer: Tokenizer) -> list[int]:
    """The BOS token, if the tokenizer puts one before plain text. The study uses no chat template that could."""
    if not isinstance(tokenizer, HubTokenizer):
        return []
    first = tokenizer.hf_tokenizer.encode("a")[:1]
    return list(first) if first == [tokenizer.hf_tokenizer.bos_token_id] else []


def think(model: Model, study: Study, controls: Controls) -> Iterator[Thought | None]:
    """Yield each step's thought, and None wherever it can pause."""
    return (event if isinstance(event, Thought) else None for event in controls.guard(_think(model, study)))


@torch.inference_mode()
def _think(model: Model, study: Study) -> Steps[None]:
    settings = study.plan.lanes[0].recipe.rewrite
    assert isinstance(settings, MomentumUpdate)
    shared = SharedContext(model, study.plan, [])
    yield from shared.read()
    choosing, reporting = halves(study.truth)
    tokens_at_once = TOKENS_AT_ONCE if model.decoder.mixes_requests else 1
    refinement = Refinement(settings, shared.reader)
    for step in range(1, settings.steps + 1):
        norms = yield from refinement.step()
        scores = yield from _label_scores(shared.reader, refinement.cache, study, tokens_at_once)
        right = [guess == truth for guess, truth in zip(scores.argmax(1).tolist(), study.truth, strict=True)]
        probabilities = dict(zip(study.labels, scores.exp().mean(0).tolist(), strict=True))
        accuracies = fmean(right), fmean(right[row] for row in choosing), fmean(right[row] for row in reporting)
        yield Thought(step, norms, probabilities, *accuracies, scores.tolist())


def halves(truth: list[int]) -> tuple[list[int], list[int]]:
    """Deal the rows out label by label, so that both halves have the same mix whatever the file's order."""
    rows = sorted(range(len(truth)), key=truth.__getitem__)
    return rows[::2], rows[1::2]


def _label_scores(reader: ContextReader, cache: list[KV], study: Study, tokens_at_once: int) -> Steps[Tensor]:
    """[example, label]: summed log-probabilities. Labels that differ only in their last token share a pass."""
    stems = sorted({tuple(ids[:-1]) for ids in study.label_ids})
    scores = torch.zeros(len(study.queries), len(study.labels), dtype=torch.float32)
    size = max(1, tokens_at_once * len(study.queries) // sum(map(len, study.queries)))
    for stem in stems:
        for first in range(0, len(study.queries), size):
            sequences = [[*query, *stem] for query in study.queries[first : first + size]]
            logprobs = (yield from reader.branches(sequences, cache, len(stem) + 1)).log_softmax(-1)
            for column, ids in enumerate(study.label_ids):
                if tuple(ids[:-1]) == stem:
                    scores[first : first + size, column] = logprobs[:, range(len(ids)), ids].sum(1).cpu()
    return scores


def verdict(thoughts: list[Thought], examples: int) -> str:
    """What the steps so far did to the accuracy. A difference within the 95% interval is no gain and no harm."""
    first, last, best = thoughts[0], thoughts[-1], max(thoughts, key=lambda thought: thought.choosing)
    if first is last:
        return (
            "One step is plain few-shot prompting, so there is nothing to compare. "
            f"On all {examples} examples it scores {_with_interval(first.accuracy, examples)}."
        )
    held_out = examples // 2
    choosing = f"the {examples - held_out} examples used for choosing"
    ends_worse = first.accuracy > _interval(last.accuracy, examples)[1]
    if best is first:
        return (
            f"{'Later steps hurt.' if ends_worse else 'No gain.'} On {choosing}, no later step beats step 1, "
            f"which is plain few-shot prompting. {_first_to_last(first, last, examples)}"
        )
    comparison = (
        f"{_headline(first.reporting, best.reporting, held_out)} Step {best.step} is best on {choosing} "
        f"({best.choosing:.0%}). On the other {held_out} it scores {_with_interval(best.reporting, held_out)}, "
        f"against {first.reporting:.0%} for step 1, which is plain few-shot prompting."
    )
    if ends_worse and last is not best:
        return f"{comparison} Going on hurts. {_first_to_last(first, last, examples)}"
    return comparison


def _headline(plain: float, refined: float, examples: int) -> str:
    """Compares two accuracies on the examples that took no part in choosing the step."""
    low, high = _interval(refined, examples)
    if plain < low:
        return "Later steps help, with these demonstrations."
    if plain < refined:
        return "No clear gain: the difference is small enough to be chance."
    return "Later steps hurt." if plain > high else "No gain."


def _first_to_last(first: Thought, last: Thought, examples: int) -> str:
    """The last step was not chosen for its score, so all the examples can judge it."""
    if last.accuracy == first.accuracy:
        change = f"is {first.accuracy:.0%} at step 1 and still"
    else:
        change = f"{'falls' if last.accuracy < first.accuracy else 'rises'} from {first.accuracy:.0%} at step 1 to"
    return f"On all {examples}, accuracy {change} {_with_interval(last.accuracy, examples)} at step {last.step}."


def _interval(accuracy: float, examples: int) -> tuple[float, float]:
    """Rounded, so that a bound of 0 or 1 is exact when it is compared."""
    from scipy.stats import binomtest  # it takes a second, which a server's start need not wait for

    low, high = map(float, binomtest(round(accuracy * examples), examples).proportion_ci(method="wilson"))
    return round(low, 9), round(high, 9)


def _with_interval(accuracy: float, examples: int) -> str:
    low, high = _interval(accuracy, examples)
    return f"{accuracy:.0%} (95% interval {low:.0%} to {high:.0%})"
