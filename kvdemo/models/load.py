"""Loading a model from the Hub or a folder. Remote code never runs."""

import os
import pickle
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError

from kvdemo.errors import KVDemoError, RequestError, brief
from kvdemo.io.json import read_json
from kvdemo.models import hub
from kvdemo.models.legacy import baichuan, midm
from kvdemo.models.model import Model
from kvdemo.models.native import families
from kvdemo.models.tokenizer import Tokenizer, load_tokenizer
from kvdemo.models.vision import Vision

# Families whose publishers' code is replaced by a mapping onto a stock class.
MAPPED = {"baichuan": baichuan, "midm-bitext-S": midm}
FAMILIES = (*families.TEXT_FAMILIES, *families.VISION_FAMILIES, *MAPPED)
DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def placement(
    device: str | torch.device | None = None, dtype: str | torch.dtype | None = None
) -> tuple[torch.device, torch.dtype]:
    """bfloat16 on CUDA and float32 on a CPU, unless the arguments or the environment say otherwise."""
    name = str(device or os.environ.get("KVDEMO_DEVICE") or ("cuda" if torch.cuda.is_available() else "cpu"))
    if name.partition(":")[0] not in ("cpu", "cuda") or (name != "cpu" and not torch.cuda.is_available()):
        raise RequestError(f"The device {brief(name)} is not available. Use cpu, or cuda on a machine with a GPU.")
    usual = "bfloat16" if name != "cpu" and torch.version.cuda else "float32"
    dtype = str(dtype or os.environ.get("KVDEMO_DTYPE") or usual).removeprefix("torch.")
    if dtype not in DTYPES:
        raise RequestError(f"The dtype must be one of {', '.join(DTYPES)}, not {brief(dtype)}.")
    return torch.device(name), DTYPES[dtype]


def read_family(name: str) -> dict[str, Any]:
    """The raw config of a supported model."""
    raw = hub.read_config(name)
    if raw.get("model_type") not in FAMILIES:
        raise families.refuse_family(name, raw.get("model_type"), FAMILIES)
    inner = (raw.get("text_config") or {}).get("model_type", "llama")
    if inner not in ("llama", "mistral", "qwen2"):
        raise RequestError(f"The language model inside {name} is of the family {inner!r}, which is not supported.")
    if raw.get("quantization_config") or raw.get("use_bidirectional_attention"):
        raise RequestError(f"{name} has quantised weights or is not causal. Choose the plain language model.")
    return raw


def load_model(
    name: str | os.PathLike[str],
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    notify: hub.Notify | None = None,
) -> Model:
    """Load a Hub id or a folder. `notify(stage, fraction)` hears of progress."""
    name = os.fspath(name)
    notify = notify or (lambda stage, fraction: None)
    place, precision = placement(device, dtype)
    raw = read_family(name)
    folder = hub.fetch(name, notify)
    notify(f"Loading {name}", 0.0)
    try:
        return _load(name, raw, folder, place, precision)
    except KVDemoError:
        raise
    except pickle.UnpicklingError:
        raise RequestError(f"The checkpoint of {name} holds more than weights, so it is not loaded.") from None
    except (OSError, ValueError, KeyError, SafetensorError) as error:
        raise RequestError(f"The files of {name} cannot be loaded: {type(error).__name__}: {error}") from error


def _load(name: str, raw: dict[str, Any], folder: Path, device: torch.device, dtype: torch.dtype) -> Model:
    family = raw["model_type"]
    if mapped := MAPPED.get(family):
        model = from_stock(name, mapped.load_stock(raw, folder, dtype), mapped.tokenizer(raw, folder), device)
        mapped.adjust(raw, model.decoder)
    else:
        sees = family in families.VISION_FAMILIES
        loader: Any = transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
        stock, info = loader.from_pretrained(folder, dtype=dtype, trust_remote_code=False, output_loading_info=True)
        if info["missing_keys"]:  # transformers would fill them with noise
            raise RequestError(f"The checkpoint of {name} lacks the weight {min(info['missing_keys'])}.")
        model = from_stock(name, stock, load_tokenizer(folder), device)
        if sees:
            model.vision = Vision(stock, folder, model.decoder)
    if (settings := folder / "generation_config.json").is_file():
        model.eos |= _ids(read_json(settings).get("eos_token_id"))
    return model


def from_stock(name: str, stock: Any, tokenizer: Tokenizer, device: torch.device) -> Model:
    """Wrap a stock model, which is used up."""
    config = stock.config.get_text_config()
    decoder = families.convert(stock.eval(), device)
    weight_bytes = decoder.linear_bytes + sum(weight.nbytes for weight in stock.parameters())
    eos = _ids(config.eos_token_id) | _ids(tokenizer.eos)
    return Model(name, decoder, tokenizer, config.max_position_embeddings, config.vocab_size, eos, weight_bytes)


def _ids(value: int | list[int] | None) -> frozenset[int]:
    return frozenset([] if value is None else value if isinstance(value, list) else [value])
