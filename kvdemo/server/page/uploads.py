"""A visitor's files. They arrive inside a call, are parsed in memory, and are never stored."""

import base64
import binascii
from collections.abc import Callable
from typing import Any

from kvdemo.calculator.configs import shape_of
from kvdemo.errors import RequestError
from kvdemo.io.budgets import average, parse_samples
from kvdemo.io.capped import Abandoned
from kvdemo.io.document import read_document
from kvdemo.io.files import check_size
from kvdemo.io.image import data_uri, parse_picture
from kvdemo.io.json import json_text, parse_json
from kvdemo.io.text import decode
from kvdemo.studies.few_shot import parse_examples
from kvdemo.validation import convert, plain

PICTURE_EDGE = 1024  # twice what any supported model reads, and small enough to go into every request


JSON_READERS: dict[str, Callable[[str, str], Any]] = {
    "budgets": lambda text, name: average(parse_samples(text, name)),
    "config": lambda text, name: plain(shape_of(convert(parse_json(text, name), dict, name))),
}


def read_upload(kind: str, name: str, content: str, abandoned: Abandoned = bool) -> dict[str, Any]:
    """The file's `content`, which arrives as base64, and any `warnings` about it."""
    name = name[:200]
    check_size(len(content) * 3 // 4 - 2, name)
    try:
        data = base64.b64decode(content)
    except binascii.Error:
        raise RequestError(f"{name} did not arrive whole. Try again.") from None
    if kind == "picture":
        picture = parse_picture(data, name, abandoned)
        picture.thumbnail((PICTURE_EDGE, PICTURE_EDGE))
        return {"content": data_uri(picture), "warnings": []}
    if kind == "document":
        document = read_document(data, name, abandoned)
        return {"content": document.text, "warnings": document.warnings}
    if kind == "examples":
        table = decode(data, name, "Use JSON or CSV.")
        return {"content": plain(parse_examples(table.text, name)), "warnings": table.warnings}
    return {"content": JSON_READERS[kind](json_text(data, name), name), "warnings": []}
