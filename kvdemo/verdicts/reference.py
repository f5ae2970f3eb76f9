"""What the lanes are held to: an expected or a suggested answer, or else the full cache's very words."""

from dataclasses import dataclass, field

from kvdemo.schema.report import LaneReport, Report
from kvdemo.verdicts.answers import Answer, expected_answer
from kvdemo.verdicts.matcher import judge
from kvdemo.verdicts.places import TokenText
from kvdemo.verdicts.question import Question, closing_question, read_question
from kvdemo.verdicts.records import Basis, Caveat, Outcome, Place
from kvdemo.verdicts.replies import read_reply
from kvdemo.verdicts.words import split_words

WORDLESS_TOKENS = 8  # a reply this long that is still only punctuation is not on its way to an answer


@dataclass
class Reference:
    basis: Basis
    caveat: Caveat | None = None  # why it is a poor yardstick
    answers: list[Answer] = field(default_factory=list)  # any one of them will do
    lane: LaneReport | None = None  # holds the full cache's tokens, where they are the basis
    place: Place | None = None


class Judge:
    """Reads a report's question and context once, then judges its lanes."""

    def __init__(self, report: Report) -> None:
        self._report, self._request = report, report.request
        self._question = self._read_question()
        if self._request.forced_ids:
            self.reference = Reference("none", "forced")
        elif expected := self._request.expected:
            self.reference = self._from_answers("expected", [expected] if isinstance(expected, str) else expected)
        elif report.suggested:
            self.reference = self._from_answers("suggested", [report.suggested])
        elif full := self._full_cache_lane():
            open_ended = self._question.kind == "open-ended"
            self.reference = Reference("full cache", "open-ended" if open_ended else "no answer", lane=full)
        else:
            self.reference = Reference("none", "no reference")

    def outcome(self, lane: LaneReport) -> Outcome:
        if full := self.reference.lane:
            same = lane.text == full.text and full.finish != "stopped"
            return "reference" if lane.is_full else "kept" if same else "unsure"
        reply = read_reply(lane.text, self._request.answer_prefix, self._question, lane.finish == "eos")
        outcomes = [judge(reply, answer) for answer in self.reference.answers]
        if "kept" in outcomes:
            return "kept"
        wordless = bool(outcomes) and len(lane.token_ids) >= WORDLESS_TOKENS and not split_words(lane.text)
        return "lost" if (wordless or set(outcomes) == {"lost"}) and lane.finish != "stopped" else "unsure"

    def said(self, lane: LaneReport) -> Place | None:
        """Where a lane's reply gives the answer, among its own tokens."""
        return TokenText(lane.pieces).locate(self.reference.answers) if self.reference.answers else None

    def _from_answers(self, basis: Basis, texts: list[str]) -> Reference:
        answers = [expected_answer(text.strip(), self._request.answer_prefix, self._question) for text in texts]
        to_give = [answer for answer in answers if answer]
        if len(to_give) < len(answers):
            return Reference("none", "answer in prefix")
        pieces = self._report.prompt_pieces[: len(self._report.context_ids)]
        context = TokenText(pieces, self._request.context if self._request.context_ids is None else None)
        return Reference(basis, answers=to_give, place=context.locate(to_give, self._question.echo))

    def _full_cache_lane(self) -> LaneReport | None:
        """Failing the full lane, one whose drift shows that it wrote the full cache's very tokens."""
        lanes = self._report.lanes
        full = [lane for lane in lanes if lane.is_full]
        same = [lane for lane in lanes if lane.kl and lane.first_divergence is None]
        return next(iter(full + same), None)

    def _read_question(self) -> Question:
        if self._request.question_ids is not None:
            return read_question("".join(self._report.prompt_pieces[len(self._report.context_ids) :]))
        return read_question(self._request.question.strip() or closing_question(self._request.context))
