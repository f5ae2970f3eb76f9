"""One question to evaluate on."""

from dataclasses import dataclass

ABSTENTION = "unanswerable"  # how a model is told to give SQuAD 2.0's empty answer
PERPLEXITY, AGREEMENT = "perplexity", "agreement"  # the metrics that need no answer


@dataclass(frozen=True)
class Case:
    context: str
    question: str
    answers: tuple[str, ...]  # the accepted ones, if any; RULER can ask for all of them
    answer_prefix: str = ""
    kind: str = "own"  # or a benchmark's task
    depth: float | None = None  # where the answer lies in the context, from 0 to 1
    length: int | None = None  # the tokens aimed at
    metric: str = "contains"  # a name in eval/metrics.py
    max_new_tokens: int = 12
    classes: tuple[str, ...] = ()  # of a classification task
    id: str = ""  # the data set's own
    system: str | None = None
    question_visible: bool = False
