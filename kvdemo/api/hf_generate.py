"""Transformers' `generate` on a compressed cache.

While the block lasts, the model's `forward` sends calls that carry our cache to the general backend, which runs
the same modules on the same weights. Every other call goes on as before, and the model's config is never touched.
"""

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers import Cache as HFCache
from transformers.modeling_outputs import CausalLMOutputWithPast

from kvdemo.cache.memory import Memory
from kvdemo.engine.checkpoint import Checkpoint
from kvdemo.engine.model_runner import Forward
from kvdemo.engine.sequences import Sequences
from kvdemo.errors import RequestError
from kvdemo.models.backends import general_decoder
from kvdemo.models.decoder import Decoder
from kvdemo.models.fingerprint import current_fingerprint
from kvdemo.models.identity import Identity, shape_in_words
from kvdemo.models.load import name_of
from kvdemo.models.model import Model
from kvdemo.models.shared_weights import language_model
from kvdemo.schema.spec import ModelSpec
from kvdemo.steps import finish

_SPECULATION = "assisted or prompt-lookup decoding, which takes tokens back"


def _refuse(what: str) -> NoReturn:
    raise RequestError(f"A compressed cache cannot do {what}. Greedy search and sampling work.")


class GenerateCache(HFCache):
    """Its length is the tokens seen. Each sequence that `generate` asks for gets a fork of the checkpoint."""

    def __init__(self, decoder: Decoder, start: Checkpoint, prompt_end: int, max_positions: int) -> None:
        super().__init__(layers=[])
        self._decoder, self._max_positions = decoder, max_positions
        self._sequences = Sequences(decoder, len(start.ids), prompt_end, max_positions, Memory(decoder.device))
        self._sequences.positioning = start.positioning
        self._sequences.checkpoints = [start.fork(self._sequences.room)]
        self._forward: Forward | None = None  # of a decoding step

    @property
    def nbytes(self) -> int:
        """What its keys and values take now, reserved room included."""
        return sum(checkpoint.cache.nbytes for checkpoint in self._sequences.checkpoints)

    @property
    def _seen(self) -> int:
        return self._sequences.seen

    @property
    def is_croppable(self) -> bool:
        return False

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self._seen

    def get_max_length(self, layer_idx: int | None = None) -> int:
        return -1

    def update(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise RequestError("These inputs work only inside their for_generate block, with the model that it was given.")

    update_conv_state = get_conv_state = get_recurrent_state = update

    def reorder_cache(self, beam_idx: Tensor) -> NoReturn:
        _refuse("beam search (num_beams)")

    def crop(self, tokens_to_remove: int) -> NoReturn:
        _refuse(_SPECULATION)

    def activate_past_recording(self, **kwargs: Any) -> NoReturn:
        _refuse(_SPECULATION)

    def forward(self, input_ids: Tensor | None = None, **arguments: Any) -> CausalLMOutputWithPast:
        self._check(input_ids, arguments)
        assert input_ids is not None
        with torch.inference_mode():
            logits = self._read(input_ids)
        return CausalLMOutputWithPast(logits=logits[:, None].clone(), cache=self)

    def _check(self, input_ids: Tensor | None, arguments: dict[str, Any]) -> None:
        for name in ("output_attentions", "output_hidden_states", "inputs_embeds", "pixel_values", "labels"):
            if arguments.get(name) is not None and arguments[name] is not False:
                _refuse(name)
        if arguments.get("use_cache") is False:
            _refuse("use_cache=False")
        if input_ids is None or arguments.get("logits_to_keep", 1) != 1:
            _refuse(_SPECULATION)
        if (mask := arguments.get("attention_mask")) is not None and not mask.all():
            _refuse("padding (an attention_mask with zeros)")
        positions = arguments.get("position_ids")
        if positions is not None and int(positions.flatten()[0]) != self._seen:
            raise RequestError("These inputs have been used. Open a new for_generate block for each call of generate.")
        if (total := self._seen + input_ids.shape[1]) > self._max_positions:
            raise RequestError(f"Too many tokens: {total} pass this model's limit of {self._max_positions} positions.")

    def _read(self, ids: Tensor) -> Tensor:
        """Logits [row, vocabulary] after `ids` [row, token]."""
        sequences, end = self._sequences, self._seen + ids.shape[1]
        if longer_prompt := ids.shape[1] > 1 and end > sequences.room.prompt_end:
            sequences.room = sequences.room._replace(prompt_end=end)
        if longer_prompt:
            finish(sequences.grow())
        if len(ids) != len(sequences.checkpoints):
            sequences.checkpoints = [sequences.checkpoints[0].fork(sequences.room) for _ in ids]
        if ids.shape[1] > 1:
            output = finish(sequences.read(ids.tolist()))
        else:
            if upkeep := sequences.upkeep():
                finish(upkeep)
            feeds = [sequences.feed(ids.tolist())]
            if not (self._forward and self._forward.fits(feeds)):
                self._forward = None  # its buffers go first
                self._forward = Forward(self._decoder, feeds)
            [output] = finish(self._forward.run(feeds))
        sequences.commit(output)
        return output.logits


class _Router:
    """Stands in for one model's `forward` while any block is open on it."""

    lock = threading.Lock()

    def __init__(self, model: Any) -> None:
        self._forward = model.forward
        functools.update_wrapper(self, self._forward, updated=())  # `generate` reads its signature
        self.replaced = vars(model).get("forward")
        self.caches: list[GenerateCache] = []

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        cache = kwargs.get("cache") if "cache" in kwargs else kwargs.get("past_key_values")
        if isinstance(cache, GenerateCache) and cache in self.caches:
            return cache.forward(*args, **kwargs)
        return self._forward(*args, **kwargs)


@contextlib.contextmanager
def _routed(model: Any, cache: GenerateCache) -> Iterator[None]:
    with _Router.lock:
        router = model.forward if isinstance(model.forward, _Router) else _Router(model)
        model.forward = router
        router.caches.append(cache)
    try:
        yield
    finally:
        with _Router.lock:
            router.caches.remove(cache)
            if not router.caches:
                del model.forward
                if router.replaced:
                    model.forward = router.replaced


@contextlib.contextmanager
def generate_inputs(
    hf_model: Any, model: Model, checkpoint: Callable[[ModelSpec], Checkpoint], following: list[int]
) -> Iterator[dict[str, Any]]:
    """`checkpoint` gives a cache that `model` made, and `following` are the ids of the question."""
    hf_model = language_model(hf_model)
    name = name_of(hf_model)
    decoder = general_decoder(name, hf_model, model.decoder.dtype)
    given = Identity(name, model.revision, shape_in_words(decoder.spec), "", current_fingerprint(hf_model))
    model.identity.require(given, "The cache")
    if decoder.device != model.decoder.device:
        raise RequestError(
            f"The cache is on {model.decoder.device}, and the model on {decoder.device}. Move the model."
        )
    start = checkpoint(decoder.spec)
    ids = torch.tensor([start.ids + following], device=decoder.device)
    cache = GenerateCache(decoder, start, ids.shape[1], model.max_positions)
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "cache": cache}
    if (
        "position_ids" in inspect.signature(hf_model.forward).parameters
    ):  # or a vision model would note offsets of its own
        inputs["position_ids"] = torch.arange(ids.shape[1], device=ids.device)[None]
    if hf_model.generation_config.cache_implementation:
        inputs["cache_implementation"] = None
    if hf_model.generation_config.use_cache is False:
        inputs["use_cache"] = True
    with _routed(hf_model, cache):
        yield inputs
