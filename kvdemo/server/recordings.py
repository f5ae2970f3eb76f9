"""Recorded examples: their files in kvdemo/data/recordings, and what the page is sent of them.

`make examples` records them. A recording is a report, as the page saves one, with a run at every ratio of the slider.
So it is judged by today's rules each time that it is opened. A Space refuses binary files, so it is stored as base64.
"""

import base64
import functools
import json
import lzma
from pathlib import Path
from typing import Any

from kvdemo.io.files import write_file
from kvdemo.schema.report import Report
from kvdemo.schema.request import DEFAULT_MODEL
from kvdemo.viz.opening import page_of
from kvdemo.viz.repeats import with_repeats, without_repeats

FOLDER = Path(__file__).parents[1] / "data" / "recordings"
ABOUT = "A run of kvdemo's engine, recorded by `make examples`. Each part is JSON, compressed with xz, in base64."


def recording_name(example: str, model: str) -> str:
    return f"{example}.{model.replace('/', '--')}"


def recorded_models(example: str) -> dict[str, str]:
    """The models that an example has been recorded with, and each recording's name. The default comes first."""
    names = sorted(file.stem for file in FOLDER.glob(f"{example}.*.json"))
    models = {name.removeprefix(f"{example}.").replace("--", "/", 1): name for name in names}
    return dict(sorted(models.items(), key=lambda item: item[0] != DEFAULT_MODEL))


def save_recording(name: str, report: dict[str, Any], heads: dict[str, Any]) -> None:
    """`heads` has, for each ratio, each lane's overview of its heads and the rows of those that it points to."""
    parts = {"about": ABOUT, "report": _compressed(report), "heads": _compressed(heads)}
    write_file(FOLDER / f"{name}.json", f"{json.dumps(parts, indent=2)}\n".encode())


def recorded_report(name: str) -> Report:
    return Report.from_dict(with_repeats(_part(name, "report")))


@functools.cache
def messages_json(name: str) -> str:
    """The messages that the recorded runs sent."""
    [question] = page_of(recorded_report(name))["questions"]
    return without_repeats(question["messages"])


def heads_json(name: str) -> str:
    """The page fetches these only when a visitor looks at single heads."""
    return _part(name, "heads")


def _compressed(value: Any) -> str:
    return base64.b64encode(lzma.compress(without_repeats(value).encode(), preset=9 | lzma.PRESET_EXTREME)).decode()


def _part(name: str, part: str) -> str:
    return lzma.decompress(base64.b64decode(json.loads((FOLDER / f"{name}.json").read_bytes())[part])).decode()
