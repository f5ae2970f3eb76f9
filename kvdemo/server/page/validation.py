"""What a visitor may ask for: the listed models and their own uploads, never a path or a URL."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

from kvdemo import fields
from kvdemo.errors import KVDemoError, RequestError, unknown
from kvdemo.files.jsonfile import parse_json
from kvdemo.files.picture import is_inline
from kvdemo.models.families import VISION_FAMILIES
from kvdemo.models.hub import read_config
from kvdemo.models.model import Model
from kvdemo.request import Lane, Request, naming_lane, request_part
from kvdemo.strategies import available


def _lanes(data: Any) -> list[Any]:
    lanes = data.get("lanes") if isinstance(data, Mapping) else None
    return lanes if isinstance(lanes, list) else []


def refuse_paths(data: Any) -> None:
    """Call it before parsing a request or a report: parsing opens the files that a request names."""
    for lane in _lanes(request_part(data)):
        options = lane.get("options") if isinstance(lane, Mapping) else None
        if isinstance(options, Mapping) and isinstance(options.get("profile"), str):
            raise RequestError("profile cannot name a file on the server. Upload the budget file, or give its numbers.")


def parse_lanes(lanes: list[Any]) -> list[Lane]:
    """A refusal names the lane by the title that the page gives it."""
    refuse_paths({"lanes": lanes})
    parsed = []
    for index, lane in enumerate(lanes):
        strategy = available().get(str(lane.get("strategy"))) if isinstance(lane, Mapping) else None
        with naming_lane(index, strategy and strategy.title):
            parsed.append(fields.build(Lane, lane, "lane"))
    return parsed


def parse_request(data: Any) -> Request:
    """For requests that are shown and not run, so that any model may be named."""
    data = request_part(data)
    return Request.from_dict({**data, "lanes": parse_lanes(lanes)} if (lanes := _lanes(data)) else data)


def admit(data: Any, models: Sequence[str]) -> Request:
    """Parse a request to run, as an object or as JSON text. One that names no model gets the first listed."""
    data = request_part(parse_json(data, "The request") if isinstance(data, str) else data)
    if isinstance(data, Mapping) and data.get("model") is None:
        data = {**data, "model": models[0]}
    request = parse_request(data)
    if request.model not in models:
        raise unknown("model", request.model, models)
    if request.image and not is_inline(request.image):
        raise RequestError("image cannot be a path or a URL here. Upload the picture, or give it as a data: URI.")
    return request


def require_context(request: Request) -> None:
    """A comparison without one would prune only the chat template."""
    if not (request.context.strip() or request.context_ids or request.image):
        raise RequestError("The context is empty, so there is nothing to compress. Type or upload a text.")


def require_vision(model: Model, request: Request, models: Sequence[str]) -> None:
    """Refuse a picture that the model cannot read, naming the listed models that can."""
    if not request.image or model.vision:
        return
    seeing = []
    for name in models:
        with contextlib.suppress(KVDemoError):
            if read_config(name).get("model_type") in VISION_FAMILIES:
                seeing.append(short_name(name))
    advice = f"Choose {' or '.join(seeing)}, or remove it." if seeing else "No model here can, so remove it."
    raise RequestError(f"{short_name(model.name)} is a text model and cannot read a picture. {advice}")


def short_name(model: str) -> str:
    return model.rstrip("/").rpartition("/")[2]
