"""What a visitor may ask for: the listed models and their own uploads, never a path or a URL."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

from kvdemo.errors import KVDemoError, RequestError, unknown
from kvdemo.io.image import is_inline
from kvdemo.io.json import parse_json
from kvdemo.models.hub import read_config
from kvdemo.models.load import is_vision_family
from kvdemo.models.model import Model
from kvdemo.schema.lane import Lane, read_lane
from kvdemo.schema.request import Request, request_part


def refuse_paths(lanes: list[Lane]) -> list[Lane]:
    """The engine would refuse them too, but only once the model is loaded."""
    if any(lane.strategy == "prefixkv" and isinstance(lane.options.get("profile"), str) for lane in lanes):
        raise RequestError("profile cannot name a file on the server. Upload the budget file, or give its numbers.")
    return lanes


def parse_lanes(lanes: list[Any]) -> list[Lane]:
    return refuse_paths([read_lane(lane, index) for index, lane in enumerate(lanes)])


def parse_request(data: Any) -> Request:
    """For requests that are shown and not run, so that any model may be named."""
    request = Request.from_dict(data)
    refuse_paths(request.lanes)
    return request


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
    if not request.image or model.vision or model.no_pictures_reason:
        return
    seeing = []
    for name in models:
        with contextlib.suppress(KVDemoError):
            if is_vision_family(read_config(name).get("model_type")):
                seeing.append(short_name(name))
    advice = f"Choose {' or '.join(seeing)}, or remove it." if seeing else "No model here can, so remove it."
    raise RequestError(f"{short_name(model.name)} is a text model and cannot read a picture. {advice}")


def short_name(model: str) -> str:
    return model.rstrip("/").rpartition("/")[2]
