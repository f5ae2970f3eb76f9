"""JSON that holds each long string once. A lane that the slider does not move has the same arrays at every ratio.

The text is `{"strings": [...], "value": ...}`, and in the value `{"$": 3}` stands for the fourth of those strings.
web/lib/repeats.js reads the same.
"""

import json
from typing import Any

SHORTEST = 48  # characters


def without_repeats(value: Any) -> str:
    numbers: dict[str, int] = {}

    def numbered(part: Any) -> Any:
        if isinstance(part, dict):
            return {name: numbered(inner) for name, inner in part.items()}
        if isinstance(part, list | tuple):
            return list(map(numbered, part))
        if isinstance(part, str) and len(part) >= SHORTEST:
            return {"$": numbers.setdefault(part, len(numbers))}
        return part

    value = numbered(value)
    return json.dumps({"strings": list(numbers), "value": value}, separators=(",", ":"))


def with_repeats(text: str) -> Any:
    strings = json.loads(text)["strings"]
    return json.loads(text, object_hook=lambda part: strings[part["$"]] if "$" in part else part)["value"]
