"""Python that reproduces a request."""

import dataclasses
import re
from typing import Any

from kvdemo.schema.request import Request
from kvdemo.validation import plain

WIDTH = 100


def snippet(request: Request) -> str:
    settings = _changed(request) | {"model": request.model, "lanes": list(map(_changed, request.lanes))}
    if "image" in settings:
        settings["image"] = settings.pop("image")  # a long data URI reads best last
    lines = "".join(f"    {name!r}: {literal(value)},\n" for name, value in settings.items())
    return (
        f"import kvdemo\n\nreport = kvdemo.run({{\n{lines}}})\n"
        "for lane in report.lanes:\n"
        '    print(lane.strategy, f"holds {lane.held_bytes / 1e6:.2f} MB", repr(lane.text))\n'
        "print(kvdemo.verdict(report).text)\n"
    )


def _changed(record: Any) -> dict[str, Any]:
    """The fields that differ from their defaults."""
    values = {field: getattr(record, field.name) for field in dataclasses.fields(record)}
    return {
        field.name: plain(value)
        for field, value in values.items()
        if value != field.default and (value not in ([], {}) or field.default is None)
    }


def literal(value: Any, indent: str = "    ") -> str:
    """For a line that starts with `indent`."""
    if isinstance(value, str) and len(value) > WIDTH and not value.startswith("data:"):
        parts = re.findall(rf"[^\n]{{0,{WIDTH}}}(?:\n|\Z)|[^\n]{{1,{WIDTH}}} |[^\n]{{{WIDTH}}}", value)
        return "(\n" + "".join(f"{indent}    {part!r}\n" for part in parts if part) + f"{indent})"
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return "[\n" + "".join(f"{indent}    {item!r},\n" for item in value) + f"{indent}]"
    return repr(value)
