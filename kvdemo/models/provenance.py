"""What every output of an evaluation or a sweep records, so that it can be made again."""

import hashlib
import json
from importlib.metadata import version
from typing import Any

import kvdemo
from kvdemo.models.folder import model_files
from kvdemo.models.model import Model


def provenance(model: Model) -> dict[str, Any]:
    return {
        "model": model.name,
        "revision": model.revision,
        "weights_digest": model.weights_digest,
        "dtype": model.precision,
        "device": model.decoder.device.type,
        "version": kvdemo.__version__,
        "torch": version("torch"),
        "transformers": version("transformers"),
    }


def digest(*parts: object) -> str:
    """The parts are JSON's types, and bytes."""
    text = json.dumps(parts, sort_keys=True, default=lambda data: hashlib.sha256(data).hexdigest())
    return hashlib.sha256(text.encode()).hexdigest()[:24]


def model_digest(model: Model) -> str:
    """Of its precision, and of a folder's files or a Hub model's revision. A model in memory may differ from both."""
    files = {}
    for path in model_files(model.name):
        with path.open("rb") as file:
            files[path.name] = hashlib.file_digest(file, "sha256").hexdigest()
    return digest(f"torch.{model.precision}", files or model.revision, *model.fingerprint.rows * model.adopted)
