"""Finds a question's answer in a text, with a model that was trained to point at the words.

The default is deepset's roberta-base-squad2 (CC BY 4.0): RoBERTa, fine-tuned on SQuAD 2.0.
"""

import functools
import math
import os
import threading
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from kvdemo.errors import KVDemoError, RequestError, brief
from kvdemo.limits import MAX_CHARACTERS
from kvdemo.models import hub
from kvdemo.models.loaded_models import LOADING
from kvdemo.schema.request import Request
from kvdemo.verdicts.question import closing_question, read_question
from kvdemo.verdicts.words import split_words

READER = "deepset/roberta-base-squad2"
OFF = "off"
# The model reads a window of the text at a time, of the size that it was trained on. All four are in its tokens.
WINDOW, OVERLAP, QUESTION_TOKENS, ANSWER_TOKENS = 384, 96, 64, 30
MOST_WINDOWS = 6  # of a longer text, it reads those with most of the question's words
# A span must score above "no answer". A short one may fall this far below, as it is then more often right than not.
SHORT_WORDS, SHORT_ALLOWANCE = 4, 3.5

_reading = threading.Lock()  # one question at a time, so that a server's visitors cannot take all of its cores


def find_answer(context: str, question: str) -> str | None:
    """The words of the context that answer the question, or None. They suit a request's `expected`.

    The first call downloads a model of 500 MB, which knows only English. KVDEMO_READER names another.
    """
    for name, text in (("context", context), ("question", question)):
        if not isinstance(text, str) or len(text) > MAX_CHARACTERS:
            raise RequestError(f"{name} must be a text of at most {MAX_CHARACTERS:,} characters, not {brief(text)}.")
    if not question.strip():
        question = closing_question(context)
        context = context.rstrip().removesuffix(question)
    if not context.strip() or read_question(question).kind != "other":
        return None
    if (name := reader_name()) == OFF:
        raise KVDemoError("No answer can be found, as KVDEMO_READER is off.")
    with _reading:
        return _remembered_answer(name, context, question.strip())


@dataclass(frozen=True)
class Suggestion:
    answer: str | None = None
    failure: str = ""  # why the model could not be asked


def suggest(request: Request) -> Suggestion:
    """An answer for a request that expects none. A run goes on without one, so a failure is returned, not raised."""
    given = request.expected, request.image, request.context_ids, request.question_ids, request.forced_ids
    if any(given) or reader_name() == OFF:
        return Suggestion()
    try:
        return Suggestion(find_answer(request.context, request.question))
    except KVDemoError as error:
        return Suggestion(failure=f"No answer was looked for in the text. {error}")


def suggest_meanwhile(request: Request) -> Future[Suggestion]:
    """`suggest` on a thread of its own, which does not hold up an interrupted program."""
    future = Future[Suggestion]()

    def work() -> None:
        try:
            future.set_result(suggest(request))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return future


def reader_name() -> str:
    return os.environ.get("KVDEMO_READER") or READER


@functools.lru_cache(maxsize=32)
def _remembered_answer(name: str, context: str, question: str) -> str | None:
    return _load(name).answer(context, question)


@functools.lru_cache(maxsize=1)
def _load(name: str) -> "Reader":
    folder = hub.fetch(name, lambda stage, fraction: None)
    try:
        with LOADING:
            tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
            model, loading = transformers.AutoModelForQuestionAnswering.from_pretrained(
                folder, dtype=torch.float32, output_loading_info=True
            )
    except Exception as error:
        raise KVDemoError(f"The files of {name} cannot be loaded: {brief(str(error), 200)}") from error
    if loading["missing_keys"]:
        raise KVDemoError(f"{name} was not trained to point at answers. Name an extractive question-answering model.")
    return Reader(model, tokenizer)


@dataclass(frozen=True)
class Span:
    score: float  # how far its logits are above those of "no answer"
    start: int  # characters of the context, half-open
    stop: int


class Reader:
    def __init__(self, model: Any, tokenizer: Any) -> None:
        self._model, self._tokenizer = model, tokenizer

    def answer(self, context: str, question: str) -> str | None:
        ending = self._tokenizer(question, add_special_tokens=False, verbose=False).encodings[0].offsets
        question = question[ending[-QUESTION_TOKENS:][0][0] :] if ending else question
        windows = self._windows(context, question)
        best = max((self._best_span(window) for window in windows), key=lambda span: span.score)
        answer, asked = _whole_words(context, best), read_question(question).echo
        words = split_words(answer)
        says_more = any(not word.filler and word.key not in asked for word in words)
        return answer if says_more and best.score > -SHORT_ALLOWANCE * (len(words) <= SHORT_WORDS) else None

    def _windows(self, context: str, question: str) -> list[Any]:
        """Each is an encoding of the question and a stretch of the context."""
        sizes = {"truncation": "only_second", "max_length": WINDOW, "stride": OVERLAP}
        windows = self._tokenizer(question, context, return_overflowing_tokens=True, **sizes).encodings
        if len(windows) <= MOST_WINDOWS:
            return list(windows)
        asked, held = read_question(question).echo, []
        for window in windows:
            offsets = _context_offsets(window).values()
            stretch = context[min(offsets)[0] : max(offsets)[1]]
            held.append(asked.intersection(word.key for word in split_words(stretch)))
        rarity = {key: math.log(1 + len(held) / sum(key in keys for keys in held)) for key in frozenset().union(*held)}
        order = sorted(range(len(windows)), key=lambda at: -math.fsum(rarity[key] for key in held[at]))
        return [windows[at] for at in order[:MOST_WINDOWS]]

    @torch.inference_mode()
    def _best_span(self, window: Any) -> Span:
        inputs = {"input_ids": torch.tensor([window.ids])}
        if "token_type_ids" in self._tokenizer.model_input_names:
            inputs["token_type_ids"] = torch.tensor([window.type_ids])
        output = self._model(**inputs)
        starts, ends = output.start_logits[0], output.end_logits[0]  # [token]; the first stands for "no answer"
        offsets = _context_offsets(window)
        tokens = torch.tensor(list(offsets))
        scores = starts[tokens, None] + ends[None, tokens] - starts[0] - ends[0]  # [first token, last token]
        lengths = tokens[None, :] - tokens[:, None] + 1
        scores = scores.masked_fill((lengths < 1) | (lengths > ANSWER_TOKENS), -math.inf)
        first, last = (int(tokens[at]) for at in divmod(int(scores.argmax()), len(tokens)))
        return Span(float(scores.max()), offsets[first][0], offsets[last][1])


def _context_offsets(window: Any) -> dict[int, tuple[int, int]]:
    """For each of a window's tokens that is the context's, its characters there."""
    return {at: span for at, (span, part) in enumerate(zip(window.offsets, window.sequence_ids, strict=True)) if part}


def _whole_words(context: str, span: Span) -> str:
    """A token can be part of a word, and a span can be only a mark."""
    offset = max(0, span.start - 100)
    nearby = context[offset : span.stop + 100]
    start, stop = span.start - offset, span.stop - offset
    words = [word for word in split_words(nearby) if word.start < stop and start < word.stop]
    return nearby[min(start, words[0].start) : max(stop, words[-1].stop)].strip().rstrip(".,;:") if words else ""
