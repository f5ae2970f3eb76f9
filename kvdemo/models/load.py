"""Loading a model from the Hub, from a folder or from memory. Remote code never runs."""

import functools
import gc
import os
import pickle
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from transformers.models.auto import modeling_auto

from kvdemo import kernels
from kvdemo.attention.logits import cuda_has_bfloat16
from kvdemo.errors import KVDemoError, RequestError, brief
from kvdemo.io.json import read_json
from kvdemo.models import backends, hub
from kvdemo.models.converters import baichuan, midm
from kvdemo.models.converters.weight_files import stored_dtype
from kvdemo.models.model import Model
from kvdemo.models.native.native_decoder import NativeDecoder
from kvdemo.models.precision import Float32Reference, float32_reference
from kvdemo.models.shared_weights import language_model, sharing_weights
from kvdemo.models.stored_weights import widened_on_use
from kvdemo.models.tokenizer import HubTokenizer, Tokenizer, load_tokenizer
from kvdemo.models.vision import load_processor
from kvdemo.schema.events import Notify
from kvdemo.schema.request import DTYPES, INT8

# Families whose publishers' code is replaced by a mapping onto a transformers class.
MAPPED = {"baichuan": baichuan, "midm-bitext-S": midm}


def _devices() -> list[str]:
    """The best first."""
    return [*["cuda"] * torch.cuda.is_available(), *["mps"] * torch.backends.mps.is_available(), "cpu"]


def _device(device: str | torch.device | None, dtype: str | torch.dtype | None) -> torch.device:
    usual = "cpu" if (dtype or os.environ.get("KVDEMO_DTYPE")) == INT8 else _devices()[0]
    name = str(device or os.environ.get("KVDEMO_DEVICE") or usual)
    if name.partition(":")[0] not in _devices():
        raise RequestError(f"The device {brief(name)} is not available. This machine has {', '.join(_devices())}.")
    return torch.device(name)


def precision_of(device: str | torch.device | None = None, dtype: str | torch.dtype | None = None) -> str:
    """bfloat16 on a CUDA card that has it, and else float32, unless the arguments or the environment say otherwise."""
    place = (chosen := _device(device, dtype)).type
    usual = "bfloat16" if place == "cuda" and torch.version.cuda and cuda_has_bfloat16(chosen) else "float32"
    name = str(dtype or os.environ.get("KVDEMO_DTYPE") or usual).removeprefix("torch.")
    if name not in DTYPES:
        raise RequestError(f"The dtype must be one of {', '.join(DTYPES)}, not {brief(name)}.")
    if name == INT8 and place != "cpu":
        raise RequestError(f"int8 runs only on a CPU, not on {place}. Use bfloat16 there.")
    return name


def placement(
    device: str | torch.device | None = None, dtype: str | torch.dtype | None = None
) -> tuple[torch.device, torch.dtype]:
    """Where a model runs, and the type of its activations and caches. With int8 weights, that is float32."""
    name = precision_of(device, dtype)
    return _device(device, dtype), torch.float32 if name == INT8 else getattr(torch, name)


def is_vision_family(family: object) -> bool:
    return family in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES


def read_family(name: str, revision: str | None = None) -> dict[str, Any]:
    """The raw config of a model that transformers can load as a causal language model."""
    raw = hub.read_config(name, revision)
    family = raw.get("model_type")
    causal = isinstance(family, str) and (
        family in MAPPED or family in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES or is_vision_family(family)
    )
    if not causal or raw.get("is_encoder_decoder") or raw.get("use_bidirectional_attention") is True:
        raise RequestError(
            f"{name} is of the family {brief(family)}, and is not a causal language model that transformers "
            f"{transformers.__version__} has code for. A model's own remote code is never run."
        )
    return raw


@torch.inference_mode(False)  # weights that were made in that mode could not take part in a gradient
def load_model(
    name: str | os.PathLike[str] | torch.nn.Module,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    notify: Notify | None = None,
    *,
    tokenizer: Any = None,
    backend: str = "auto",
    revision: str | None = None,
) -> Model:
    """Load a Hub id or a folder, or take a loaded transformers model, which stays usable and unchanged.

    `tokenizer` is transformers' own, or a vision model's processor. `notify(stage, fraction)` hears of progress.
    `revision` is a Hub model's branch, tag or commit.
    """
    backends.check_backend(backend)
    if revision and (not isinstance(name, str | os.PathLike) or Path(name).expanduser().is_dir()):
        raise RequestError("revision goes with a Hub id, not with a folder or a loaded model.")
    if not isinstance(name, str | os.PathLike):
        return _adopt(language_model(name), device, dtype, tokenizer, backend)
    name = os.fspath(name)
    notify = notify or (lambda stage, fraction: None)
    (place, precision), wanted = placement(device, dtype), precision_of(device, dtype)
    raw = read_family(name, revision)
    folder = hub.fetch(name, notify, revision)
    notify(f"Loading {name}", 0.0)
    try:
        if raw["model_type"] in MAPPED:
            model = _load_mapped(name, raw, folder, place, None if wanted == INT8 else precision, backend)
        else:
            text, processor = (load_tokenizer(folder), None) if tokenizer is None else _readers(tokenizer)
            processor, fault = (processor, None) if processor else _load_processor(raw, folder)
            measured = wanted != "float32" and not raw.get("quantization_config")
            reference = _reference(name, raw, folder, place, text) if measured else None
            new_hf_model = functools.partial(
                _load_hf_model, name, raw, folder, place, INT8 if wanted == INT8 else precision
            )
            model = backends.build(name, new_hf_model, text, place, backend, processor)
            model.no_pictures_reason = model.no_pictures_reason or fault
            model.float32_reference = reference
    except KVDemoError:
        raise
    except pickle.UnpicklingError:
        raise RequestError(f"The checkpoint of {name} holds more than weights, so it is not loaded.") from None
    except (OSError, ValueError, KeyError, ImportError, SafetensorError) as error:
        raise RequestError(f"The files of {name} cannot be loaded: {type(error).__name__}: {error}") from error
    model.revision = None if Path(name).expanduser().is_dir() else folder.name
    return quantised(model) if wanted == INT8 else model


def name_of(hf_model: Any) -> str:
    """A loaded model knows its name, but not its revision."""
    return hf_model.name_or_path or type(hf_model).__name__


def _adopt(hf_model: Any, device: Any, dtype: Any, tokenizer: Any, backend: str) -> Model:
    place, precision = placement(device or hf_model.device, dtype or hf_model.dtype)
    if precision != hf_model.dtype or (device and place.type != hf_model.device.type):
        raise RequestError(
            f"A loaded model runs as it is, which is {hf_model.dtype} on {hf_model.device}. "
            "Move it with its own `to`, or leave device and dtype out."
        )
    text, processor = _readers(tokenizer)
    borrowed = dtype != INT8

    def new_hf_model() -> Any:
        return sharing_weights(hf_model) if borrowed else widened_on_use(sharing_weights(hf_model))

    name = name_of(hf_model)
    model = backends.build(name, new_hf_model, text, hf_model.device, backend, processor, borrowed=borrowed)
    model.adopted = True
    if not processor and is_vision_family(hf_model.config.model_type):
        model.no_pictures_reason = "load_model needs its processor as `tokenizer`"
    if precision != torch.float32 or dtype == INT8:
        model.float32_reference = float32_reference(hf_model, text)
    return quantised(model) if dtype == INT8 else model


def _readers(given: Any) -> tuple[Tokenizer, Any]:
    """A tokenizer, and the processor if there is one."""
    if given is None:
        return Tokenizer(), None
    if isinstance(given, transformers.ProcessorMixin):
        parts: Any = given
        return HubTokenizer(parts.tokenizer), given if hasattr(given, "image_processor") else None
    if not isinstance(given, transformers.PreTrainedTokenizerBase):
        raise RequestError(f"tokenizer must be a transformers tokenizer or processor, not {type(given).__name__}.")
    return HubTokenizer(given), None


def _load_processor(raw: dict[str, Any], folder: Path) -> tuple[Any, str | None]:
    """A vision model's processor, or why there is none. The model then still reads text."""
    try:
        return load_processor(folder) if is_vision_family(raw["model_type"]) else None, None
    except (ImportError, KeyError, OSError, ValueError) as error:
        return None, f"its processor cannot be loaded ({type(error).__name__}: {brief(str(error).strip(), 160)})"


def _reference(
    name: str, raw: dict[str, Any], folder: Path, device: torch.device, tokenizer: Tokenizer
) -> Float32Reference | None:
    reference = float32_reference(_load_hf_model(name, raw, folder, device, "auto"), tokenizer)
    gc.collect()  # or its model would stay in memory beside the next
    return reference


def _load_hf_model(name: str, raw: dict[str, Any], folder: Path, device: torch.device, dtype: torch.dtype | str) -> Any:
    if dtype == INT8:
        return widened_on_use(_load_hf_model(name, raw, folder, device, stored_dtype(folder)))
    sees = is_vision_family(raw["model_type"])
    loader: Any = transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
    placed = {"device_map": device} if raw.get("quantization_config") else {}  # such weights cannot be moved later
    hf_model, info = loader.from_pretrained(
        folder, dtype=dtype, trust_remote_code=False, output_loading_info=True, **placed
    )
    if info["missing_keys"]:  # transformers would fill them with noise
        raise RequestError(f"The checkpoint of {name} lacks the weight {min(info['missing_keys'])}.")
    return hf_model


def _load_mapped(
    name: str, raw: dict[str, Any], folder: Path, device: torch.device, dtype: torch.dtype | None, backend: str
) -> Model:
    """Without a `dtype`, it is ready to be quantised."""
    if backend == "transformers" or raw.get("quantization_config"):
        raise RequestError(f"{name} has no code in transformers. It runs only unquantised, on the native backend.")
    mapped = MAPPED[raw["model_type"]]

    def new_hf_model() -> Any:
        hf_model = mapped.load_hf_model(raw, folder, dtype)
        return hf_model if dtype else widened_on_use(hf_model)

    model = backends.build(name, new_hf_model, mapped.tokenizer(raw, folder), device, "native", mapped=True)
    assert isinstance(model.decoder, NativeDecoder)
    mapped.adjust(raw, model.decoder)
    if (settings := folder / "generation_config.json").is_file():
        model.eos |= backends.token_ids(read_json(settings).get("eos_token_id"))
        model.generation_settings = backends.generation_settings(read_json(settings))
    return model


def quantised(model: Model) -> Model:
    """Round the weights of a float32 model's linear layers to 8 bits, in place."""
    decoder = model.decoder
    if not isinstance(decoder, NativeDecoder) or not kernels.load():
        raise RequestError(
            "int8 needs the native backend and the compiled kernels, which need torch 2.10. "
            f"{model.name} lacks one of them here. Use float32 or bfloat16."
        )
    before = decoder.linear_bytes
    decoder.quantise()
    gc.collect()  # the checks' copies of the model refer to themselves, and would keep the checkpoint mapped
    model.weight_bytes += decoder.linear_bytes - before
    return model
