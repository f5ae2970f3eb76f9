"""Opening and saving reports for the page. They can be large, so they travel compressed, and one at a time."""

import base64
import gzip
import io
import json
import threading
import zlib
from typing import Any

from kvdemo.errors import RequestError
from kvdemo.io.json import json_text, parse_json
from kvdemo.schema.report import Report
from kvdemo.schema.request import request_part
from kvdemo.server.admission import parse_request
from kvdemo.viz.opening import page_of
from kvdemo.viz.page_messages import form_of
from kvdemo.viz.saving import report_of

MOST_BYTES = 256_000_000

_converting = threading.Lock()


def open_file(name: str, content: str) -> str:
    """A report's messages, or a request on its own."""
    with _converting:
        saved = _unzipped(content, name[:200])
        if request_part(saved) is saved:  # with no model, the page's choice stays
            form = form_of(parse_request(saved))
            form["request"]["model"] = saved.get("model")
            return _zipped(form)
        return _zipped(page_of(Report.from_dict(saved)))


def save_report(content: str) -> str:
    with _converting:
        return _zipped(report_of(_unzipped(content, "The page's runs")))


def _unzipped(content: str, name: str) -> Any:
    try:
        data = gzip.GzipFile(fileobj=io.BytesIO(base64.b64decode(content))).read(MOST_BYTES + 1)
    except (EOFError, OSError, ValueError, zlib.error):
        raise RequestError(f"{name} did not arrive whole. Try again.") from None
    if len(data) > MOST_BYTES:
        raise RequestError(
            f"{name} is larger than the page's limit of {MOST_BYTES // 10**6} MB. Use kvdemo.Report.load."
        )
    return parse_json(json_text(data, name), name)


def _zipped(value: Any) -> str:
    return base64.b64encode(gzip.compress(json.dumps(value, separators=(",", ":")).encode(), 1)).decode()
