"""What the page knows from the start: strategies, examples, evidence and limits."""

import base64
import json
from collections.abc import Sequence
from importlib import resources
from typing import Any

from kvdemo import limits, strategies
from kvdemo.cache.packed import GROUP
from kvdemo.events import ATTENTION_DECADES
from kvdemo.request import Request
from kvdemo.studies import eval_pages
from kvdemo.studies.calculator import SHAPES

DATA = resources.files("kvdemo") / "data"


def examples() -> list[dict[str, Any]]:
    """Each has a title, a note on what to look for, and a request. Only the picture's names a model."""
    folder = DATA / "examples"
    found = [
        json.loads(file.read_text("utf-8")) for file in sorted(folder.iterdir(), key=str) if file.name.endswith(".json")
    ]
    for example in found:
        request = example["request"]
        if name := request.get("image"):
            request["image"] = "data:image/png;base64," + base64.b64encode((folder / name).read_bytes()).decode()
        example |= {"model": request.get("model"), "request": Request.from_dict(request).to_dict()}
    return found


def page_settings(models: Sequence[str], metered: bool) -> dict[str, Any]:
    return {
        "models": models,
        "metered": metered,
        "examples": [example for example in examples() if example["model"] in (None, *models)],
        "evidence": eval_pages.fragment(json.loads((DATA / "evidence.json").read_text("utf-8"))),
        "shapes": SHAPES,
        "maxCharacters": limits.MAX_CHARACTERS,
        "maxFileBytes": limits.MAX_FILE_BYTES,
        "drawing": {
            "strategies": {name: strategies.describe(cls) for name, cls in strategies.available().items()},
            "group": GROUP,
            "decades": ATTENTION_DECADES,
        },
    }
