"""What the page knows from the start: models, strategies, examples, evidence and limits."""

import json
import os
from importlib import resources
from typing import Any

from kvdemo import limits
from kvdemo.cache.formats.kivi import GROUP
from kvdemo.eval import export
from kvdemo.eval.calculator.deployment import MAX_BATCH, MAX_TOKENS
from kvdemo.eval.calculator.shapes import SHAPES
from kvdemo.schema.events import ATTENTION_DECADES
from kvdemo.schema.groups import described
from kvdemo.schema.request import Request
from kvdemo.server.page.validation import short_name
from kvdemo.server.service import Service
from kvdemo.validation import controls, plain


def page_settings(service: Service) -> dict[str, Any]:
    evidence = json.loads((resources.files("kvdemo") / "data" / "evidence.json").read_text("utf-8"))
    space = os.environ.get("SPACE_ID")
    return {
        "models": [{"name": name, "title": short_name(name)} for name in service.models],
        "metered": service.host.metered,
        # Inside the Hub's frame a visitor keeps their GPU quota, so links lead there.
        "home": space and f"https://huggingface.co/spaces/{space}",
        "examples": plain(service.examples.examples),
        "numbers": {control["name"]: control for control in controls(Request) if control["low"] is not None},
        "evidence": export.fragment(evidence),
        "shapes": {name: plain(shape) for name, shape in SHAPES.items()},
        "scaleLimits": {"tokens": {"low": 1, "high": MAX_TOKENS}, "batch": {"low": 1, "high": MAX_BATCH}},
        "maxPercent": round(100 * limits.MAX_RATIO),
        "maxCharacters": limits.MAX_CHARACTERS,
        "maxFileBytes": limits.MAX_FILE_BYTES,
        "strategies": described(),
        "group": GROUP,
        "decades": ATTENTION_DECADES,
    }
