"""Finds a model's files, in a folder or on the Hub, and words what can go wrong."""

import contextlib
import functools
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from huggingface_hub import constants, errors

from kvdemo.errors import RequestError, brief
from kvdemo.io.json import read_json
from kvdemo.schema.events import Notify
from kvdemo.validation import convert

_SMALL_FILES = ("*.json", "*.model", "*.jinja", "merges.txt")  # never *.py: remote code is not even fetched
_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")


def is_read_only(name: str) -> bool:
    """Whether the Hub's cache cannot take this model's files. A Space's cannot, if the Space preloads models."""
    folder = Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}")
    return not os.access(next(filter(os.path.exists, (folder, *folder.absolute().parents))), os.W_OK)


def _folder(name: str, revision: str | None) -> Path | None:
    """Where the model lies, if the Hub need not be asked. A newer commit could not go into a read-only cache."""
    if (path := Path(name).expanduser()).is_dir():
        return path
    config = is_read_only(name) and hub.try_to_load_from_cache(name, "config.json", revision=revision)
    if isinstance(config, str) and any(file for weights in _WEIGHTS for file in Path(config).parent.glob(weights)):
        return Path(config).parent
    return None


def _cache_for(name: str) -> dict[str, Any]:
    """The argument that sends a download past a read-only cache."""
    return {"cache_dir": _spare_cache().name} if is_read_only(name) else {}


@functools.cache
def _spare_cache() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="kvdemo-hub-")


def read_config(name: str, revision: str | None = None) -> dict[str, Any]:
    """The raw config, so that a family is refused before its weights are fetched."""
    if path := _folder(name, revision):
        if not (path / "config.json").is_file():
            raise _no_config(name, [file.name for file in path.iterdir()], path.joinpath)
        config = read_json(path / "config.json")
    elif name.lower().endswith(".gguf"):
        raise _no_config(name, [name], Path)
    else:
        download = functools.partial(hub.hf_hub_download, name, revision=revision, **_cache_for(name))
        with _worded(name):
            try:
                config = read_json(download("config.json"))
            except errors.RemoteEntryNotFoundError:
                raise _no_config(name, hub.list_repo_files(name, revision=revision), download) from None
    if not isinstance(config, dict):
        raise RequestError(f"The config.json of {name} is not a JSON object.")
    return config


def _no_config(name: str, files: list[str], path_of: Callable[[str], str | Path]) -> RequestError:
    """Says what it is instead."""
    if "adapter_config.json" in files:
        base = convert(read_json(path_of("adapter_config.json")), dict, name).get("base_model_name_or_path")
        return RequestError(
            f"{name} is an adapter, not a whole model. Use its base model{f' {brief(base, 200)}' * bool(base)}, "
            "or load both with PEFT and give the result to kvdemo.load_model."
        )
    if not any(file.lower().endswith(".gguf") for file in files):
        return RequestError(f"The model {name} has no config.json, so it is not in transformers' format.")
    base = None
    with contextlib.suppress(OSError, ValueError):
        base = (hub.metadata_load(path_of("README.md")) or {}).get("base_model") if "README.md" in files else None
    named = f", {brief(base[0] if isinstance(base, list) else base, 200)}" if base else ""
    return RequestError(f"{name} is in llama.cpp's format, GGUF. Use the base model that it was made from{named}.")


def fetch(name: str, notify: Notify, revision: str | None = None) -> Path:
    """The folder that holds the model, downloaded if need be. Offline, the Hub's own cache serves."""
    if found := _folder(name, revision):
        return found
    notify(f"Fetching {name}", 0.0)
    download = functools.partial(hub.snapshot_download, name, revision=revision, **_cache_for(name))
    with _worded(name):
        for weights in _WEIGHTS:
            folder = Path(download(allow_patterns=[*_SMALL_FILES, weights], ignore_patterns="*/*"))
            if any(folder.glob(weights)):
                break
    return folder


@contextlib.contextmanager
def _worded(name: str) -> Iterator[None]:
    from httpx2 import HTTPError  # only the Hub needs it

    try:
        yield
    except errors.GatedRepoError:
        raise RequestError(
            f"The model {name} is gated. Accept its terms on huggingface.co and set HF_TOKEN, or choose another model."
        ) from None
    except errors.RevisionNotFoundError:
        raise RequestError(f"The model {name} has no such revision on the Hub.") from None
    except (errors.RepositoryNotFoundError, errors.RemoteEntryNotFoundError, errors.HFValidationError):
        raise RequestError(
            f"Unknown model {brief(name, 200)}: it is neither a folder nor a public model on the Hub. Check the name."
        ) from None
    except (errors.OfflineModeIsEnabled, errors.EntryNotFoundError, HTTPError, OSError) as error:
        raise RequestError(
            f"The model {brief(name, 200)} could not be downloaded ({type(error).__name__}). "
            "Check its name, the connection and the free disk space, then try again."
        ) from None
