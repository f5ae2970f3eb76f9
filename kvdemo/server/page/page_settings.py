"""What the page knows from the start: models, strategies, examples and limits."""

import os
from typing import Any

from kvdemo import limits
from kvdemo.calculator.deployment import MAX_BATCH, MAX_TOKENS
from kvdemo.server.admission import short_name
from kvdemo.server.examples import read_examples
from kvdemo.server.page.recordings import recorded_models
from kvdemo.server.service import Service
from kvdemo.validation import plain
from kvdemo.viz.page_data import common_settings
from kvdemo.viz.page_messages import form_of


def page_settings(service: Service) -> dict[str, Any]:
    space = os.environ.get("SPACE_ID")
    return {
        **common_settings(),
        "models": [{"name": name, "title": short_name(name)} for name in service.models],
        "precisions": service.host.precisions,
        "metered": service.host.metered,
        # Inside the Hub's frame a visitor keeps their GPU quota, so links lead there.
        "home": space and f"https://huggingface.co/spaces/{space}",
        "examples": [
            plain(example) | form_of(example.request) | {"recordings": recorded_models(example.name)}
            for example in read_examples(service.models)
        ],
        "scaleLimits": {
            "tokens": {"low": 1, "high": MAX_TOKENS},
            "batch": {"low": 1, "high": MAX_BATCH},
            "newTokens": {"low": 0, "high": MAX_TOKENS},
        },
        "maxCharacters": limits.MAX_CHARACTERS,
        "maxFileBytes": limits.MAX_FILE_BYTES,
    }
