"""Whether a reply gives an answer."""

from kvdemo.verdicts.answers import Answer, expected_answer
from kvdemo.verdicts.question import read_question
from kvdemo.verdicts.records import Outcome
from kvdemo.verdicts.replies import Reply, read_reply
from kvdemo.verdicts.words import split_words

NEGATIONS = frozenset(["not", "never", "cannot", "isn", "wasn", "aren", "weren"])


def gives_answer(reply: str, answer: str, question: str = "", prefix: str = "") -> bool:
    """For an evaluation, where a reply counts only if the verdict would call it kept. It follows the `prefix`."""
    asked = read_question(question.strip())
    wanted = expected_answer(answer.strip(), prefix, asked)
    return wanted is None or judge(read_reply(reply, prefix, asked, ended=True), wanted) == "kept"


def judge(reply: Reply, answer: Answer) -> Outcome:
    if not answer.words:
        return "kept" if answer.text in reply.text else "lost"
    wanted = set(answer.keys)
    missing = wanted - {word.key for word in reply.words}
    if not missing:
        return "unsure" if _denies(reply, wanted) or _is_scattered(reply, answer) else "kept"
    if not reply.ended and _was_still_answering(reply, answer):
        return "unsure"
    share_missing = len(missing) / len(wanted)
    if share_missing > 0.5:
        return "lost"
    # "Nora Smith" is not "Nora Quill", but "Quill" may be.
    beside = {word.key for phrase in reply.phrases() if wanted & {word.key for word in phrase} for word in phrase}
    replaced = bool(beside - wanted)
    return "lost" if replaced and (share_missing == 0.5 or missing & answer.numbers) else "unsure"


def _denies(reply: Reply, wanted: set[str]) -> bool:
    """Whether a negation of the reply's own comes just before the answer, wherever it appears."""
    negations = NEGATIONS - wanted - reply.known
    phrases = [[word.key for word in phrase] for phrase in reply.phrases()]
    holding = [keys for keys in phrases if wanted.intersection(keys)]
    return bool(holding) and all(keys[0] in negations for keys in holding)


def _is_scattered(reply: Reply, answer: Answer) -> bool:
    """In a script without spaces, the right characters far apart spell other words."""
    if not any(word.is_unspaced for word in answer.words):
        return False
    wanted, keys = set(answer.keys), [word.key for word in reply.words]
    length = len(split_words(answer.text)) + 1
    return not any(wanted.issubset(keys[start : start + length]) for start in range(len(keys)))


def _was_still_answering(reply: Reply, answer: Answer) -> bool:
    """Whether a reply that was cut off had said nothing yet, or only the start of the answer."""
    if reply.words and reply.end_of_sentence(reply.words[0]) is not None:
        return False
    return "".join(answer.keys).startswith("".join(word.key for word in reply.words if reply.is_new(word)))
