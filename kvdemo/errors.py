"""Errors whose message is written for the user."""

import difflib
from collections.abc import Iterable


class KVDemoError(Exception):
    """Something failed, and the message says what to do about it."""


class RequestError(KVDemoError, ValueError):
    """A request, a file or a flag is wrong."""


def brief(value: object, limit: int = 60) -> str:
    """Quote a user's value, short enough for a message."""
    text = repr(value)
    return text if len(text) <= limit else text[: limit - 1] + "…"


def unknown(kind: str, name: object, known: Iterable[str]) -> RequestError:
    """Refuse a name, and offer the nearest known one."""
    choices = sorted(known)
    nearest = difflib.get_close_matches(str(name)[:200].lower(), choices, n=1, cutoff=0.5)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    listing = f"Choose from: {', '.join(choices)}." if choices else "There are none to set."
    return RequestError(f"Unknown {kind} {brief(name)}.{hint} {listing}")


def explain(error: BaseException) -> str:
    """Word any failure of a run for the person who started it."""
    if isinstance(error, KVDemoError):
        return str(error)
    text = str(error).lower()
    if isinstance(error, MemoryError) or "out of memory" in text or "can't allocate memory" in text:
        return "The machine ran out of memory. Shorten the context, or use fewer lanes or a smaller model."
    return f"The run failed unexpectedly ({type(error).__name__}: {brief(str(error), 200)}). Try again."
