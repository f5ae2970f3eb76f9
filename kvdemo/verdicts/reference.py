"""What the lanes are held to: the expected answers, or else the full cache's."""

from dataclasses import dataclass, field
from functools import partial

from kvdemo.schema.report import LaneReport, Report
from kvdemo.verdicts.answers import Answer, expected_answer, stated_answer
from kvdemo.verdicts.matcher import judge
from kvdemo.verdicts.places import ANYWHERE, ContextText
from kvdemo.verdicts.question import Question, read_question
from kvdemo.verdicts.records import Basis, Caveat, Outcome, Place
from kvdemo.verdicts.replies import Reply, read_reply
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
        self._context = ContextText(report)
        self._question = self._read_question()
        if self._request.forced_ids:
            self.reference = Reference("none", "forced")
        elif expected := self._request.expected:
            self.reference = self._from_expected([expected] if isinstance(expected, str) else expected)
        elif full := self._full_cache_lane():
            self.reference = self._from_full_cache(full)
        else:
            self.reference = Reference("none", "no reference")

    def outcome(self, lane: LaneReport) -> Outcome:
        full = self.reference.lane
        if full and lane.is_full:
            return "reference"
        if full and lane.text == full.text and (self.reference.answers or full.finish != "stopped"):
            return "kept"
        reply = self._reply(lane)
        outcomes = [judge(reply, answer) for answer in self.reference.answers]
        if "kept" in outcomes:
            return "kept"
        if self.reference.caveat == "unsupported" and self._is_likely(self._stated_answer(lane)):
            return "unsure"  # it differs from an answer that the context lacks, so it may be the one that is right
        wordless = bool(outcomes) and len(lane.token_ids) >= WORDLESS_TOKENS and not split_words(lane.text)
        return "lost" if (wordless or set(outcomes) == {"lost"}) and lane.finish != "stopped" else "unsure"

    def _from_expected(self, texts: list[str]) -> Reference:
        answers = [expected_answer(text.strip(), self._request.answer_prefix, self._question) for text in texts]
        to_give = [answer for answer in answers if answer]
        if len(to_give) < len(answers):
            return Reference("none", "answer in prefix")
        return Reference("expected", answers=to_give, place=self._locate(to_give))

    def _from_full_cache(self, full: LaneReport) -> Reference:
        if self._question.kind == "open-ended":
            return Reference("full cache", "open-ended", lane=full)
        answer = self._stated_answer(full)
        if not answer:
            return Reference("full cache", "no answer" if full.finish == "eos" else "cut off", lane=full)
        checkable = self._context.words and not self._request.image and self._question.kind != "yes or no"
        in_system = set(answer.keys) <= {word.key for word in split_words(self._request.system or "")}
        unsupported = checkable and not self._context.find(answer, self._question.echo)
        unsupported = unsupported and not (answer.words and in_system)
        return Reference("full cache", "unsupported" if unsupported else None, [answer], full, self._sure_place(answer))

    def _sure_place(self, answer: Answer) -> Place | None:
        """The phrase is only a guess at the answer. It is pointed at only where the context bears the guess out."""
        found = self._context.find(answer, self._question.echo)
        return self._context.place(found) if found and self._context.is_about(found[0], self._question.echo) else None

    def _stated_answer(self, lane: LaneReport) -> Answer | None:
        relevance = partial(self._context.relevance, question_keys=self._question.echo)
        return stated_answer(self._reply(lane), self._question, relevance)

    def _is_likely(self, answer: Answer | None) -> bool:
        """Whether the context holds it amid most of the question's words."""
        echo = self._question.echo
        found = answer and self._context.find(answer, echo)
        return any(self._context.relevance(word, echo) > ANYWHERE + 0.5 for word in found or [])

    def _full_cache_lane(self) -> LaneReport | None:
        """Failing the full lane, one whose drift shows that it wrote the full cache's very tokens."""
        lanes = self._report.lanes
        full = [lane for lane in lanes if lane.is_full]
        same = [lane for lane in lanes if lane.kl and lane.first_divergence is None]
        return next(iter(full + same), None)

    def _locate(self, answers: list[Answer]) -> Place | None:
        found = (self._context.find(answer, self._question.echo) for answer in answers)
        return next((self._context.place(words) for words in found if words), None)

    def _reply(self, lane: LaneReport) -> Reply:
        return read_reply(lane.text, self._request.answer_prefix, self._question, lane.finish == "eos")

    def _read_question(self) -> Question:
        if self._request.question_ids is not None:
            return read_question("".join(self._report.prompt_pieces[len(self._report.context_ids) :]))
        return read_question(self._request.question.strip() or self._context.closing_question())
