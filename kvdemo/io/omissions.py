"""Warnings that name what a document shows and its text lacks."""

import re
from collections import Counter

from kvdemo.errors import brief
from kvdemo.io.text import Document

PICTURE, OBJECT, COMMENT = "picture", "embedded object", "comment"
_UNNAMED = re.compile("[\ufffd\ue000-\uf8ff]")  # the private ones mean something only in their own font


def left_out(counts: Counter[str], name: str) -> list[str]:
    """One warning, or none. `counts` says how many there are of each kind, such as `PICTURE`."""
    listed = ", ".join(f"{count:,} {kind}{'s' * (count > 1)}" for kind, count in counts.items() if count)
    return [f"The text of {name} leaves out: {listed}."] if listed else []


def with_unnamed_signs_marked(document: Document, name: str) -> Document:
    """A sign that only its font can draw becomes U+FFFD, and a warning shows where the first one is."""
    text, count = _UNNAMED.subn("\ufffd", document.text)
    if not count:
        return document
    first = text.index("\ufffd")
    place = brief(" ".join(text[max(0, first - 20) : first + 20].split()))
    warning = (
        f"{name} has {count:,} sign{'s' * (count > 1)} that no font names, marked \ufffd. The first is in {place}."
    )
    return Document(text, [*document.warnings, warning])
