"""Errors whose message is written for the user."""

import difflib
import re
from collections.abc import Iterable


class KVDemoError(Exception):
    """Something failed, and the message says what to do about it."""


class RequestError(KVDemoError, ValueError):
    """A request, a file or a flag is wrong."""


class TooLong(RequestError):
    """A prompt is over a limit of its length."""


def brief(value: object, limit: int = 60) -> str:
    """Quote a user's value, short enough for a message."""
    text = repr(value)
    return text if len(text) <= limit else text[: limit - 1] + "…"


def unknown(kind: str, name: object, known: Iterable[str]) -> RequestError:
    """Refuse a name, and offer a known one only if it is plainly the one meant."""
    choices = sorted(known)
    typed = _words(str(name)[:200])
    meant = [choice for choice in choices if _misspells(typed, _words(choice))]
    meant = meant or [choice for choice in choices if typed and set(typed) < set(_words(choice))]  # words left out
    hint = f" Did you mean {meant[0]!r}?" if len(meant) == 1 else ""
    listing = f"Choose from: {', '.join(choices)}." if choices else "There are none to set."
    return RequestError(f"Unknown {kind} {brief(name)}.{hint} {listing}")


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", name.lower())


def _misspells(typed: list[str], known: list[str]) -> bool:
    """Word by word, because top_k and top_p are alike as wholes and still mean different things."""
    if len(typed) == len(known):
        return all(map(_is_slip, typed, known))
    return len(typed) == 1 and _likeness(typed[0], "".join(known)) >= 0.9  # the words run together


def _is_slip(typed: str, word: str) -> bool:
    one_wrong_letter = len(typed) == len(word) > 2 and sum(map(str.__ne__, typed, word)) == 1
    return one_wrong_letter or _likeness(typed, word) >= 0.75


def _likeness(first: str, second: str) -> float:
    return difflib.SequenceMatcher(None, first, second).ratio()


def explain(error: BaseException) -> str:
    """Word any failure of a run for the person who started it."""
    if isinstance(error, KVDemoError):
        return str(error)
    text = str(error).lower()
    if isinstance(error, MemoryError) or "out of memory" in text or "can't allocate memory" in text:
        return "The machine ran out of memory. Shorten the context, or use fewer lanes or a smaller model."
    return f"The run failed unexpectedly ({type(error).__name__}: {brief(str(error), 200)}). Try again."
