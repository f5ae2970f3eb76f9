"""What the page knows from the start: models, strategies, examples and limits."""

import os
from collections.abc import Sequence
from typing import Any

from kvdemo import limits
from kvdemo.calculator.deployment import MAX_BATCH, MAX_TOKENS
from kvdemo.server.admission import short_name
from kvdemo.server.examples import read_examples
from kvdemo.server.recordings import recorded_models
from kvdemo.server.service import Service
from kvdemo.validation import plain
from kvdemo.viz.page_data import common_settings
from kvdemo.viz.page_messages import form_of


def page_settings(service: Service) -> dict[str, Any]:
    space = os.environ.get("SPACE_ID")
    return settings_for(service.models) | {
        "precisions": service.host.precisions,
        "metered": service.host.metered,
        # Inside the Hub's frame a visitor keeps their GPU quota, so links lead there.
        "home": space and f"https://huggingface.co/spaces/{space}",
    }


def settings_for(models: Sequence[str]) -> dict[str, Any]:
    """Those of a page with no host behind it."""
    examples = read_examples(models)
    return {
        **common_settings(),
        "models": [{"name": name, "title": short_name(name)} for name in models],
        "precisions": [],
        "metered": False,
        "home": None,
        "examples": [plain(example) | form_of(example.request) for example in examples],
        "recordings": [recorded_models(example.name) for example in examples],
        "scaleLimits": {
            "tokens": {"low": 1, "high": MAX_TOKENS},
            "batch": {"low": 1, "high": MAX_BATCH},
            "newTokens": {"low": 0, "high": MAX_TOKENS},
        },
        "maxCharacters": limits.MAX_CHARACTERS,
        "maxFileBytes": limits.MAX_FILE_BYTES,
    }
