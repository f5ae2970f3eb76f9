"""A visitor's files. They arrive inside a call, are parsed in memory, and are never stored."""

import base64
import binascii
from collections.abc import Callable
from typing import Any

from kvdemo import fields
from kvdemo.errors import RequestError
from kvdemo.files.budgets import average, parse_samples
from kvdemo.files.document import read_document
from kvdemo.files.jsonfile import parse_json
from kvdemo.files.picture import data_uri, parse_picture
from kvdemo.files.text import check_size, decode
from kvdemo.report import Report
from kvdemo.request import request_part
from kvdemo.server.page.validation import parse_request, refuse_paths
from kvdemo.studies.calculator import shape_of
from kvdemo.studies.thinking import parse_examples

PICTURE_EDGE = 1024  # twice what any supported model reads, and small enough to go into every request


def _picture(data: bytes, name: str) -> str:
    picture = parse_picture(data, name)
    picture.thumbnail((PICTURE_EDGE, PICTURE_EDGE))
    return data_uri(picture)


def _saved(data: bytes, name: str) -> dict[str, Any]:
    """A report, or a request on its own."""
    saved = parse_json(decode(data, name), name)
    refuse_paths(saved)
    if request_part(saved) is saved:
        return {"request": parse_request(saved).to_dict() | {"model": saved.get("model")}}  # None: the page's choice
    return Report.from_dict(saved).to_dict()


READERS: dict[str, Callable[[bytes, str], Any]] = {
    "document": lambda data, name: fields.plain(read_document(data, name)),
    "picture": _picture,
    "saved": _saved,
    "budgets": lambda data, name: average(parse_samples(decode(data, name), name)),
    "examples": lambda data, name: fields.plain(parse_examples(decode(data, name), name)),
    "config": lambda data, name: shape_of(fields.convert(parse_json(decode(data, name), name), dict, name)),
}


def read_upload(kind: str, name: str, content: str) -> Any:
    """`content` is base64."""
    name = name[:200]
    check_size(len(content) * 3 // 4 - 2, name)
    try:
        data = base64.b64decode(content)
    except binascii.Error:
        raise RequestError(f"{name} did not arrive whole. Try again.") from None
    return READERS[kind](data, name)
