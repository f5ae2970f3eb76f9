"""The files that the page fetches by name. A server sends them, and `kvdemo site` writes them out."""

import functools
import json
from collections.abc import Callable

from kvdemo.server import recordings
from kvdemo.server.page.evidence import DATA, evidence_html, ranking
from kvdemo.viz.html_export import export_template


def page_files() -> dict[str, Callable[[], str]]:
    """For each name, what makes the file's text."""
    files: dict[str, Callable[[], str]] = {
        "export.html": export_template,
        "evidence.html": evidence_html,
        "ranking.json": lambda: json.dumps(ranking()),
        "methods.json": lambda: (DATA / "methods.json").read_text("utf-8"),
    }
    for name in (file.stem for file in recordings.FOLDER.glob("*.json")):
        files[f"recordings/{name}.json"] = functools.partial(recordings.messages_json, name)
        files[f"recordings/{name}.heads.json"] = functools.partial(recordings.heads_json, name)
    return files
