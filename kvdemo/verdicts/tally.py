"""The count over several questions to the same caches. It shows a cache that was lucky once."""

from collections.abc import Sequence
from dataclasses import dataclass

from kvdemo.errors import RequestError
from kvdemo.verdicts.judge import smallest_keeper
from kvdemo.verdicts.records import Caveat, LaneTally, LaneVerdict, Outcome, Tally, Verdict
from kvdemo.verdicts.sentences import CAVEATS, MOST_NAMED, joined, keepers, subject

NO_ANSWER = "there is no answer to check"
# Such a question says nothing about what the compression lost.
NOT_COUNTED: dict[Caveat | None, str] = {
    "forced": "the tokens were forced",
    "answer in prefix": "the reply's forced start holds the answer",
    "no reference": "there is no full cache and no expected answer",
    "stopped": "the run was stopped",
    "open-ended": NO_ANSWER,
    "no answer": NO_ANSWER,
    "full cache wrong": "even the full cache misses the answer",
    "full cache unsure": "it is unclear whether the full cache gives the answer",
    "ratio moved": "the ratio moved during the run",
}
UNANSWERED = "not answered at this setting"
OWN_CACHES = "Each question was compressed with the context, so each had caches of its own."


@dataclass(frozen=True)
class _Counted:
    number: int  # of the question, from 1
    verdict: Verdict


def tally(verdicts: Sequence[Verdict | None], strategies: Sequence[str], question_visible: bool = False) -> Tally:
    """Count one verdict for each question, or None for one without an answer. All are of lanes with `strategies`."""
    given = [verdict for verdict in verdicts if verdict]
    if not given or any(len(verdict.lanes) != len(strategies) for verdict in given):
        raise RequestError("A count needs at least one verdict, and the same lanes in each.")
    reasons = [NOT_COUNTED.get(verdict.caveat) if verdict else UNANSWERED for verdict in verdicts]
    counted = [_Counted(at + 1, verdict) for at, verdict in enumerate(verdicts) if verdict and not reasons[at]]
    lanes = [_lane_tally(lane, index, counted) for index, lane in enumerate(given[0].lanes)]
    compressed = {index: lane for index, lane in enumerate(lanes) if strategies[index] != "full"}
    overall = {index: _overall(lane) for index, lane in compressed.items()}

    sentences = _result(list(compressed.values()), len(counted)) + _left_out(reasons)
    if any(one.verdict.caveat == "sampled" for one in counted):
        sentences.append(CAVEATS["sampled"])
    if question_visible:
        sentences.append(OWN_CACHES)
    return Tally(" ".join(sentences), lanes, smallest_keeper(overall), reasons)


def _lane_tally(lane: LaneVerdict, index: int, counted: list[_Counted]) -> LaneTally:
    def numbers(*outcomes: Outcome) -> list[int]:
        return [one.number for one in counted if one.verdict.lanes[index].outcome in outcomes]

    kept = numbers("kept", "reference")
    text = f"kept {len(kept)} of {len(counted)}" if counted else ""
    judged = [one.verdict.lanes[index] for one in counted]
    held, share = _mean([one.held_bytes for one in judged]), _mean([one.held_share for one in judged])
    held_bytes = None if held is None else round(held)
    return LaneTally(lane.name, lane.size, kept, numbers("lost"), numbers("unsure"), text, held_bytes, share)


def _mean(values: Sequence[float | None]) -> float | None:
    return sum(filter(None, values)) / len(values) if values and None not in values else None


def _overall(lane: LaneTally) -> LaneVerdict:
    """A lane keeps the answers only if it keeps every one."""
    outcome: Outcome = "lost" if lane.lost else "unsure" if lane.unsure or not lane.kept else "kept"
    return LaneVerdict(lane.name, outcome, lane.size, None, None, lane.held_bytes, lane.held_share)


def _result(lanes: list[LaneTally], counted: int) -> list[str]:
    """`lanes` are those other than the full cache."""
    if not counted:
        return ["No question can be counted yet."]
    if not lanes:
        return ["No compressed lane ran, so there is nothing to compare."]
    perfect = [_overall(lane) for lane in lanes if len(lane.kept) == counted]
    if perfect:
        first = keepers(perfect, "keep", f"{counted} of {counted} {'answer' if counted == 1 else 'answers'}")
    else:
        first = "No compressed lane keeps every answer"
    rest = sorted((lane for lane in lanes if len(lane.kept) < counted), key=lambda lane: -len(lane.kept))
    return [f"{sentence}." for sentence in (first, *_shortfalls(rest, counted))]


def _shortfalls(lanes: list[LaneTally], counted: int) -> list[str]:
    """One sentence for the lanes that missed the same questions. Only the first few are named, to fit a phone."""
    alike: dict[tuple[tuple[int, ...], tuple[int, ...]], list[LaneTally]] = {}
    for lane in lanes:
        alike.setdefault((tuple(lane.lost), tuple(lane.unsure)), []).append(lane)
    sentences = []
    for (lost, unsure), group in list(alike.items())[:MOST_NAMED]:
        sentence = f"{subject(list(map(_overall, group)), 'keep')} {len(group[0].kept)} of {counted}"
        sentence += f", losing {_questions(lost)}" if lost else ""
        sentences.append(sentence + (f"; the verdict is unsure about {_questions(unsure)}" if unsure else ""))
    if unnamed := [lane for group in list(alike.values())[MOST_NAMED:] for lane in group]:
        sentences.append(f"{subject(list(map(_overall, unnamed)), 'keep')} at most {len(unnamed[0].kept)}")
    return sentences


def _left_out(reasons: list[str | None]) -> list[str]:
    sentences = []
    for reason in dict.fromkeys(filter(None, reasons)):
        numbers = [at + 1 for at, given in enumerate(reasons) if given == reason]
        ending = reason if reason == UNANSWERED else f"not counted: {reason}"
        sentences.append(f"{_questions(numbers).capitalize()} {'is' if len(numbers) == 1 else 'are'} {ending}.")
    return sentences


def _questions(numbers: Sequence[int]) -> str:
    return f"{'question' if len(numbers) == 1 else 'questions'} {joined(list(map(str, numbers)))}"
