"""What a visitor may ask for: the listed models and their own uploads, never a path or a URL."""

from collections.abc import Mapping, Sequence
from typing import Any

from kvdemo.errors import RequestError, unknown
from kvdemo.files.jsonfile import parse_json
from kvdemo.files.picture import is_inline
from kvdemo.request import Request, request_part


def refuse_paths(data: Any) -> None:
    """Call it before parsing a request or a report: parsing opens the files that a request names."""
    data = request_part(data)
    lanes = data.get("lanes") if isinstance(data, Mapping) else None
    for lane in lanes if isinstance(lanes, list) else []:
        options = lane.get("options") if isinstance(lane, Mapping) else None
        if isinstance(options, Mapping) and isinstance(options.get("profile"), str):
            raise RequestError("profile cannot name a file on the server. Upload the budget file, or give its numbers.")


def admit(data: Any, models: Sequence[str]) -> Request:
    """Parse a request, as an object or as JSON text. One that names no model gets the first listed."""
    data = request_part(parse_json(data, "The request") if isinstance(data, str) else data)
    refuse_paths(data)
    if isinstance(data, Mapping) and data.get("model") is None:
        data = {**data, "model": models[0]}
    request = Request.from_dict(data)
    if request.model not in models:
        raise unknown("model", request.model, models)
    if request.image and not is_inline(request.image):
        raise RequestError("image cannot be a path or a URL here. Upload the picture, or give it as a data: URI.")
    return request
