"""The page's examples, from kvdemo/data/examples. recordings.py has their results."""

import base64
import json
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources
from typing import Any

from kvdemo.schema.request import Request


@dataclass(frozen=True)
class Example:
    name: str  # of its file
    title: str
    note: str  # what to look for
    request: Request
    own_model: bool  # it needs the model that it names


def read_examples(models: Sequence[str]) -> list[Example]:
    """Those that can run on `models`. One that names no model gets the first."""
    folder = resources.files("kvdemo") / "data" / "examples"
    examples = []
    for file in sorted(folder.iterdir(), key=str):
        if not file.name.endswith(".json"):
            continue
        saved = json.loads(file.read_text("utf-8"))
        fields: dict[str, Any] = {"model": models[0], **saved["request"]}
        if name := fields.get("image"):
            fields["image"] = "data:image/png;base64," + base64.b64encode((folder / name).read_bytes()).decode()
        if fields["model"] in models:
            name, own_model = file.name.removesuffix(".json"), "model" in saved["request"]
            examples.append(Example(name, saved["title"], saved["note"], Request(**fields), own_model))
    return examples
