"""Finds a model's files, in a folder or on the Hub, and words what can go wrong."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from huggingface_hub import errors

from kvdemo.errors import RequestError, brief
from kvdemo.io.json import read_json
from kvdemo.schema.events import Notify
from kvdemo.validation import convert

_SMALL_FILES = ("*.json", "*.model", "*.jinja", "merges.txt")  # never *.py: remote code is not even fetched


def read_config(name: str, revision: str | None = None) -> dict[str, Any]:
    """The raw config, so that a family is refused before its weights are fetched."""
    if (path := Path(name).expanduser()).is_dir():
        if not (path / "config.json").is_file():
            raise _no_config(name, [file.name for file in path.iterdir()], path.joinpath)
        config = read_json(path / "config.json")
    elif name.lower().endswith(".gguf"):
        raise _no_config(name, [name], Path)
    else:
        download = functools.partial(hub.hf_hub_download, name, revision=revision)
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
    if Path(name).expanduser().is_dir():
        return Path(name).expanduser()
    notify(f"Fetching {name}", 0.0)
    with _worded(name):
        for weights in ("model*.safetensors", "pytorch_model*.bin"):
            wanted = [*_SMALL_FILES, weights]
            folder = Path(hub.snapshot_download(name, revision=revision, allow_patterns=wanted, ignore_patterns="*/*"))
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
