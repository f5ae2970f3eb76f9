"""What the page knows from the start: models, strategies, examples, evidence and limits."""

import dataclasses
import json
import os
from importlib import resources
from typing import Any

from kvdemo import fields, limits, strategies
from kvdemo.events import ATTENTION_DECADES
from kvdemo.request import Request
from kvdemo.server.page.validation import short_name
from kvdemo.server.service import Service
from kvdemo.sizes import GROUP
from kvdemo.studies import eval_pages
from kvdemo.studies.calculator import MAX_BATCH, MAX_TOKENS, SHAPES


def page_settings(service: Service) -> dict[str, Any]:
    evidence = json.loads((resources.files("kvdemo") / "data" / "evidence.json").read_text("utf-8"))
    space = os.environ.get("SPACE_ID")
    return {
        "models": [{"name": name, "title": short_name(name)} for name in service.models],
        "metered": service.host.metered,
        # Inside the Hub's frame a visitor keeps their GPU quota, so links lead there.
        "home": space and f"https://huggingface.co/spaces/{space}",
        "examples": fields.plain(service.examples.examples),
        "numbers": {
            field.name: {"default": field.default, **field.metadata}
            for field in dataclasses.fields(Request)
            if field.metadata
        },
        "evidence": eval_pages.fragment(evidence),
        "shapes": SHAPES,
        "scaleLimits": {"tokens": {"low": 1, "high": MAX_TOKENS}, "batch": {"low": 1, "high": MAX_BATCH}},
        "maxPercent": round(100 * limits.MAX_RATIO),
        "maxCharacters": limits.MAX_CHARACTERS,
        "maxFileBytes": limits.MAX_FILE_BYTES,
        "strategies": {name: strategies.describe(cls) for name, cls in strategies.available().items()},
        "group": GROUP,
        "decades": ATTENTION_DECADES,
    }
