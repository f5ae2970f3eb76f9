"""A verdict in plain sentences."""

from kvdemo.verdicts.places import shorten
from kvdemo.verdicts.records import Basis, Caveat, LaneVerdict, Place

MOST_NAMED = 3  # a longer list is counted, so that the text fits a phone
ALL_BUT_GONE = 0.1  # a lane that held no more than this share of a place "dropped" it
WORD_FOR_WORD = "the full cache word for word"
FRACTIONS = {
    3 / 4: "three quarters of",
    2 / 3: "two thirds of",
    1 / 2: "half",
    1 / 3: "a third of",
    1 / 4: "a quarter of",
    1 / 5: "a fifth of",
    1 / 10: "a tenth of",
}
CAVEATS: dict[Caveat, str] = {
    "forced": "The tokens were forced, so no lane chose its own answer.",
    "answer in prefix": "The forced start of the reply already holds the expected answer, so it tests no lane.",
    "no reference": "There is nothing to compare with: add the full cache or an expected answer.",
    "stopped": "The run was stopped, so the replies are unfinished.",
    "open-ended": "The text is open-ended, so there is no one answer to check.",
    "no answer": "There is no answer to check, so replies are only compared with the full cache's.",
    "full cache wrong": "Even the full cache misses the answer, so try a larger model.",
    "full cache unsure": "It is unclear whether even the full cache gives the answer.",
    "ratio moved": "The ratio moved during the run, so the answers were not all written from the caches at the end.",
    "sampled": "Sampling is on, so another seed may end differently.",
}
AFTERTHOUGHTS = ("ratio moved", "sampled")  # these follow the result; the others change how it reads, and come first
NOTHING_TO_JUDGE = ("forced", "answer in prefix", "no reference")
ONLY_WORDING_TO_JUDGE = ("open-ended", "no answer")


def verdict_text(
    lanes: list[LaneVerdict], drifts: list[float | None], caveat: Caveat | None, place: Place | None, basis: Basis
) -> str:
    """`lanes` are those other than the full cache, and `drifts` theirs."""
    if caveat in NOTHING_TO_JUDGE:
        sentences = closest(lanes, drifts)
    elif not lanes:
        sentences = [] if caveat else [f"The full cache gives the {basis} answer."] * (basis != "full cache")
        sentences.append("No compressed lane ran, so there is nothing to compare.")
    elif caveat in ONLY_WORDING_TO_JUDGE:
        same = [lane for lane in lanes if lane.outcome == "kept"]
        sentences = [f"{keepers(same, 'match', WORD_FOR_WORD)}."] if same else []
        sentences += departures(lanes, drifts)
    else:
        # Where the full cache fails too, what a lane dropped explains nothing.
        sentences = _result(lanes, None if caveat == "full cache wrong" else place)
    if caveat:
        sentences.insert(len(sentences) if caveat in AFTERTHOUGHTS else 0, CAVEATS[caveat])
    return " ".join(sentences)


def share_of_memory(size: float) -> str:
    """Such as "a quarter of the memory", or "28% of the memory"."""
    fraction = next((words for share, words in FRACTIONS.items() if abs(size - share) < 0.005), None)
    percent = f"{size:.1%}" if size < 0.095 or 0.99 < size < 1 else f"{size:.0%}"
    return f"{fraction or f'{percent} of'} the memory"


def _result(lanes: list[LaneVerdict], place: Place | None) -> list[str]:
    kept, lost, unsure = ([lane for lane in lanes if lane.outcome == each] for each in ("kept", "lost", "unsure"))
    sentences = [keepers(kept, "keep", "the answer")] if kept else []
    if lost:
        sentences.append(f"{subject(lost, 'lose')} {'it' if kept else 'the answer'}{_cause(lost, place)}")
    if unsure and len(sentences) == 2:
        sentences[-1] += f"; the verdict is unsure about {listed(unsure)}"
    elif unsure:
        sentences.append(f"The verdict is unsure about {listed(unsure)}")
    return [f"{sentence}." for sentence in sentences]


def suggestion_note(answers: list[str]) -> str:
    quotes = joined([f"“{shorten(answer)}”" for answer in answers])
    many = len(answers) > 1
    return f"No answer was given, so {quotes} {'were' if many else 'was'} found in the text and taken for it."


def departures(lanes: list[LaneVerdict], drifts: list[float | None]) -> list[str]:
    """How far the lanes drift whose replies are not the full cache's."""
    others = [(lane, drift) for lane, drift in zip(lanes, drifts, strict=True) if lane.outcome != "kept"]
    measured = sorted(((drift, lane.name) for lane, drift in others if drift is not None), key=lambda pair: pair[0])
    if not measured:
        return [f"{subject([lane for lane, _ in others], 'write')} something else."] if others else []
    (least, nearest), (most, furthest) = measured[0], measured[-1]
    if len(measured) == 1:
        return [f"{nearest} writes something else, with a drift of {least:.2f}."]
    who = "The others" if len(others) < len(lanes) else "The lanes"
    return [f"{who} drift from the full cache by {least:.2f} ({nearest}) to {most:.2f} ({furthest})."]


def closest(lanes: list[LaneVerdict], drifts: list[float | None]) -> list[str]:
    """With no answer to check, drift still ranks the lanes."""
    measured = [(round(drift, 3), lane) for drift, lane in zip(drifts, lanes, strict=True) if drift is not None]
    if len({drift for drift, _ in measured}) < 2:
        return []
    least, most = min(drift for drift, _ in measured), max(drift for drift, _ in measured)
    closest, furthest = ([lane for drift, lane in measured if drift == end] for end in (least, most))
    return [f"{subject(closest, 'stay')} closest to the full cache; {subject(furthest, 'stray')} furthest."]


def keepers(lanes: list[LaneVerdict], verb: str, what: str) -> str:
    """Who kept the answer, and which of them is smallest. Sizes that read the same are a tie."""
    sentence = f"{subject(lanes, verb)} {what}"
    if any(lane.held_bytes is None for lane in lanes):
        return sentence
    least = min(lanes, key=lambda lane: lane.held_bytes or 0)
    if (least.held_share or 0) >= 1:
        return f"{sentence}, but {'saves' if len(lanes) == 1 else 'save'} no memory"
    share = memory_of(least)
    smallest = [lane for lane in lanes if memory_of(lane) == share]
    if len(smallest) == len(lanes):
        return f"{sentence} in {share}" if len(lanes) == 1 else f"{sentence}, each in {share}"
    return f"{sentence}; {listed(smallest)} {'is' if len(smallest) == 1 else 'are'} the smallest, at {share}"


def memory_of(lane: LaneVerdict) -> str:
    """A report that an earlier release saved with no full lane has nothing to take a share of."""
    return f"{(lane.held_bytes or 0) / 1e6:.2f} MB" if lane.held_share is None else share_of_memory(lane.held_share)


def _cause(lost: list[LaneVerdict], place: Place | None) -> str:
    """Only what the masks show: a lane can hold every entry and still lose the answer, as a quantised one does."""
    shares = [lane.place_kept for lane in lost if lane.place_kept is not None]
    if not place or len(shares) < len(lost):
        return ""
    they = "it" if len(lost) == 1 else "they"
    droppers = [lane for lane, share in zip(lost, shares, strict=True) if share < 0.5]
    if droppers:
        most_held = max(share for share in shares if share < 0.5)
        how_much = "" if most_held <= ALL_BUT_GONE else "most of "
        who = they if len(droppers) == len(lost) else listed(droppers)
        return f": {who} dropped {how_much}“{place.text}”"
    return f", though {they} held {'' if min(shares) == 1 else 'at least half of '}“{place.text}”"


def subject(lanes: list[LaneVerdict], verb: str) -> str:
    ending = "" if len(lanes) > 1 else "es" if verb.endswith("ch") else "s"
    return f"{listed(lanes)} {verb}{ending}"


def listed(lanes: list[LaneVerdict]) -> str:
    names = [lane.name for lane in lanes]
    if len(names) > MOST_NAMED:
        names = [*names[: MOST_NAMED - 1], f"{len(names) - MOST_NAMED + 1} more"]
    return joined(names)


def joined(items: list[str]) -> str:
    return items[0] if len(items) == 1 else f"{', '.join(items[:-1])} and {items[-1]}"
