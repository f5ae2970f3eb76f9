"""From a transformers model to a Model, on the fastest backend that gives transformers' logits."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from typing import Any

import torch

from kvdemo.errors import RequestError, brief, unknown
from kvdemo.models import check
from kvdemo.models.check import Unsupported
from kvdemo.models.decoder import Decoder
from kvdemo.models.fingerprint import fingerprint
from kvdemo.models.general.general_decoder import GeneralDecoder
from kvdemo.models.general.general_vision import GeneralVision, check_pictures
from kvdemo.models.identity import weights_digest
from kvdemo.models.model import Model
from kvdemo.models.native import families
from kvdemo.models.native.native_decoder import NativeDecoder
from kvdemo.models.native.native_vision import NativeVision
from kvdemo.models.shared_weights import sharing_weights, with_own_weights
from kvdemo.models.tokenizer import Tokenizer

BACKENDS = ("auto", "native", "transformers")
UNLIMITED = 1 << 20  # positions, for a config that states none
# How a family's own code fails on a cache or an attention function that it was not written for.
_FAILURES = (Unsupported, AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)


def check_backend(backend: str) -> None:
    if backend not in BACKENDS:
        raise unknown("backend", backend, BACKENDS)


def build(
    name: str,
    new_hf_model: Callable[[], Any],
    tokenizer: Tokenizer,
    device: torch.device,
    backend: str = "auto",
    processor: Any = None,
    mapped: bool = False,
    borrowed: bool = False,
) -> Model:
    """`new_hf_model` gives a model that may be used up. A `mapped` one is known to suit the native decoder.
    A `borrowed` one shares its weights with the user's.

    The checks run where the transformers model is, before it moves: a ZeroGPU Space has no GPU while it starts.
    """
    hf_model = new_hf_model().eval().requires_grad_(False)
    config, digest = hf_model.config.get_text_config(decoder=True), weights_digest(hf_model)
    eos = token_ids(getattr(config, "eos_token_id", None)) | token_ids(hf_model.generation_config.eos_token_id)
    eos |= token_ids(tokenizer.eos)
    settings = generation_settings(hf_model.generation_config.to_dict())
    positions = getattr(config, "max_position_embeddings", None) or UNLIMITED
    known = mapped or families.knows(hf_model)
    if backend == "native" and not known:
        raise RequestError(f"The native backend does not know {name}, of the family {hf_model.config.model_type!r}.")

    def wrap(decoder: Decoder, weight_bytes: int) -> Model:
        model = Model(name, decoder, tokenizer, positions, config.vocab_size, eos, weight_bytes, digest, found)
        model.generation_settings = settings
        return model

    with _refusing(name, hf_model.config.model_type):
        reference, found = check.hf_logits(hf_model, check.some_ids(config.vocab_size)), fingerprint(hf_model)
        if known and backend != "transformers":
            # A CPU packs the matrices, so it copies the other weights too. A GPU has no room for a second copy.
            shared = sharing_weights(hf_model) if borrowed and device.type != "cpu" else None
            try:
                hf_model = with_own_weights(hf_model) if borrowed and shared is None else hf_model
                native = _native(hf_model, device, reference)
            except _FAILURES as error:
                if backend == "native" or _is_out_of_memory(error):
                    raise
                logging.getLogger(__name__).warning("%s runs on the general backend: %s.", name, _reason(error))
                hf_model = new_hf_model().eval().requires_grad_(False)
            else:
                model = wrap(native, native.linear_bytes + sum(weight.nbytes for weight in hf_model.parameters()))
                model.vision = NativeVision(hf_model, processor, native) if processor else None
                model.borrowed = shared
                return model
        general = GeneralDecoder(sharing_weights(hf_model))
        check.compare(general, reference)
    model = wrap(general, general.linear_bytes)
    model.borrowed = hf_model if borrowed else None
    if processor:
        _add_vision(model, general, hf_model, processor)
    general.move_to(device)
    return model


def general_decoder(name: str, hf_model: Any, dtype: torch.dtype) -> GeneralDecoder:
    """Unchecked, for weights that have passed the check at load. Its caches are of `dtype`."""
    with _refusing(name, hf_model.config.model_type):
        return GeneralDecoder(sharing_weights(hf_model), dtype)


@contextlib.contextmanager
def _refusing(name: str, family: str) -> Iterator[None]:
    try:
        yield
    except _FAILURES as error:
        if _is_out_of_memory(error) or isinstance(error, RequestError):
            raise
        raise RequestError(f"{name}, of the family {family!r}, cannot be run: {_reason(error)}.") from error


def _native(hf_model: Any, device: torch.device, reference: check.Reference) -> NativeDecoder:
    here = hf_model.device
    moves = device.type != here.type or device.index not in (None, here.index)
    if moves:
        check.compare(families.convert(sharing_weights(hf_model), here), reference)
        return families.convert(hf_model, device)
    decoder = families.convert(hf_model, here)
    check.compare(decoder, reference)
    return decoder


def _add_vision(model: Model, decoder: GeneralDecoder, hf_model: Any, processor: Any) -> None:
    """A model whose pictures fail the check still reads text."""
    try:
        decoder.embeds, vision = True, GeneralVision(decoder.model, processor)
        check_pictures(vision, decoder, hf_model)
        model.vision = vision
    except _FAILURES as error:
        decoder.embeds, model.no_pictures_reason = False, _reason(error)


def _is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, torch.OutOfMemoryError) or "can't allocate memory" in str(error)


def _reason(error: Exception) -> str:
    if isinstance(error, Unsupported):
        return str(error)
    return (
        f"its code does not work with kvdemo's cache and attention ({type(error).__name__}: {brief(str(error), 160)})"
    )


def generation_settings(config: dict[str, Any]) -> dict[str, Any]:
    """From a generation config. transformers samples from the best 50 unless that says otherwise."""
    names = {"top_k": "top_k", "top_p": "top_p", "repetition_penalty": "repetition_penalty", "stop": "stop_strings"}
    return {"top_k": 50} | {ours: config[theirs] for ours, theirs in names.items() if config.get(theirs) is not None}


def token_ids(value: int | list[int] | None) -> frozenset[int]:
    return frozenset([] if value is None else value if isinstance(value, list) else [value])
