"""Pictures for the general backend: the model runs as it is, up to the point where it calls its language model."""

from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from kvdemo.models import check
from kvdemo.models.decoder import Decoder
from kvdemo.models.vision import Picture, Vision

_embedding: ContextVar[bool] = ContextVar("kvdemo_embedding", default=False)


class _Embedded(Exception):
    """Carries the language model's arguments out of the pass."""


def _stop_if_embedding(module: Any, args: Any, kwargs: dict[str, Any]) -> None:
    if _embedding.get():
        raise _Embedded(kwargs["inputs_embeds"][0], kwargs.get("position_ids"))


class GeneralVision(Vision):
    def __init__(self, model: Any, processor: Any) -> None:
        """`model` is a decoder's own."""
        super().__init__(processor, model.config.image_token_id)
        self._model = model
        model.get_decoder().register_forward_pre_hook(_stop_if_embedding, with_kwargs=True)

    def inputs(self, ids: list[int], picture: Picture) -> dict[str, Tensor]:
        """The model's arguments, besides the ids."""
        device, dtype = self._model.device, self._model.dtype
        tensors = {name: torch.from_numpy(array).to(device) for name, array in picture.inputs.items()}
        marks = (torch.tensor([ids], device=device) == self._token).long()
        tensors = {name: tensor.to(dtype) if tensor.is_floating_point() else tensor for name, tensor in tensors.items()}
        return tensors | dict.fromkeys(picture.type_inputs, marks)

    def embed(self, ids: list[int], picture: Picture, decoder: Decoder) -> tuple[Tensor, Tensor | None]:
        token = _embedding.set(True)
        try:
            self._model.forward(
                torch.tensor([ids], device=decoder.device), **self.inputs(ids, picture), use_cache=False
            )
        except _Embedded as reached:
            embeddings, position_ids = reached.args
            return embeddings, position_ids[-3:] if position_ids is not None and position_ids.ndim == 3 else None
        finally:
            _embedding.reset(token)
        raise check.Unsupported("it does not hand its pictures to its language model as embeddings")


@torch.inference_mode()
def check_pictures(vision: GeneralVision, decoder: Decoder, hf_model: Any) -> None:
    """Some families attend within a picture, or feed it in, in ways that a text's check cannot show."""
    noise = Image.fromarray(np.random.default_rng(0).integers(256, size=(56, 84, 3), dtype=np.uint8))
    template = vision.chat.frame(None, picture=True) if vision.chat else vision.plain_template(True)
    template, picture = vision.with_picture(template, noise)
    ids = [*template.opening_ids, *check.some_ids(hf_model.config.get_text_config(decoder=True).vocab_size)]
    reference = check.hf_logits(hf_model, ids, **vision.inputs(ids, picture))
    embeddings, position_ids = vision.embed(ids[: -sum(check.PASSES[1:])], picture, decoder)
    check.compare(decoder, reference, (embeddings, position_ids))
    vision.has_position_axes = position_ids is not None
