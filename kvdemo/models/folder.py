"""Which files in a folder are a model's. Results and caches may lie beside them."""

import os
from pathlib import Path

from kvdemo.io.files import mark_input

_PATTERNS = "model*.safetensors* pytorch_model* *config.json *token* *.model *template* vocab.* merges.*".split()


def model_files(name: str) -> list[Path]:
    """None, if the name is not a folder's."""
    folder = os.path.expanduser(name)
    paths = sorted(Path(folder).iterdir()) if os.path.isdir(folder) else []
    return [path for path in paths if path.is_file() and any(map(path.match, _PATTERNS))]


def mark_model_files(name: str) -> None:
    for path in model_files(name):
        mark_input(path)
