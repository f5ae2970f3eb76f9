"""Finds a model's files, in a folder or on the Hub, and words what can go wrong."""

import contextlib
import fnmatch
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from httpx2 import HTTPError
from huggingface_hub import errors

from kvdemo.errors import RequestError, brief
from kvdemo.io.json import read_json

Notify = Callable[[str, float], None]

_SMALL_FILES = ("*.json", "*.model", "*.jinja", "merges.txt")  # never *.py: remote code is not even fetched


def read_config(name: str) -> dict[str, Any]:
    """The raw config, so that a family is refused before its weights are fetched."""
    path = Path(name).expanduser()
    if path.is_dir():
        if not (path / "config.json").is_file():
            raise RequestError(f"The model folder {name} has no config.json.")
        config = read_json(path / "config.json")
    else:
        with _worded(name):
            config = read_json(hub.hf_hub_download(name, "config.json"))
    if not isinstance(config, dict):
        raise RequestError(f"The config.json of {name} is not a JSON object.")
    return config


def fetch(name: str, notify: Notify) -> Path:
    """The folder that holds the model, downloaded if need be."""
    if Path(name).expanduser().is_dir():
        return Path(name).expanduser()
    with _worded(name):
        try:
            files = [file for file in hub.list_repo_files(name) if "/" not in file]
        except (errors.OfflineModeIsEnabled, HTTPError, OSError):
            folder = Path(hub.hf_hub_download(name, "config.json", local_files_only=True)).parent
            if any(folder.glob("*.safetensors")) or any(folder.glob("*.bin")):
                return folder
            raise
        weights = fnmatch.filter(files, "model*.safetensors") or fnmatch.filter(files, "pytorch_model*.bin")
        small = [file for pattern in _SMALL_FILES for file in fnmatch.filter(files, pattern)]
        for index, file in enumerate(weights):
            if not isinstance(hub.try_to_load_from_cache(name, file), str):
                notify(f"Downloading {name}, file {index + 1} of {len(weights)}", index / len(weights))
                hub.hf_hub_download(name, file)
        wanted = small + weights
        cached = [hub.try_to_load_from_cache(name, file) for file in wanted]
        if all(isinstance(path, str) for path in cached):
            return Path(str(cached[0])).parent
        return Path(hub.snapshot_download(name, allow_patterns=wanted))


@contextlib.contextmanager
def _worded(name: str) -> Iterator[None]:
    try:
        yield
    except errors.GatedRepoError:
        raise RequestError(
            f"The model {name} is gated. Accept its terms on huggingface.co and set HF_TOKEN, or choose another model."
        ) from None
    except (errors.RepositoryNotFoundError, errors.RemoteEntryNotFoundError, errors.HFValidationError):
        raise RequestError(
            f"Unknown model {brief(name, 200)}: it is neither a folder nor a public model on the Hub. Check the name."
        ) from None
    except (errors.OfflineModeIsEnabled, errors.EntryNotFoundError, HTTPError, OSError) as error:
        raise RequestError(
            f"The model {brief(name, 200)} could not be downloaded ({type(error).__name__}). "
            "Check its name, the connection and the free disk space, then try again."
        ) from None
