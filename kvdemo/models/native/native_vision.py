"""Pictures for the native decoder: transformers' vision tower, and its features in place of the picture's tokens."""

from typing import Any

import torch
from torch import Tensor

from kvdemo.models.decoder import Decoder
from kvdemo.models.native.native_decoder import NativeDecoder
from kvdemo.models.vision import Picture, Vision

_TOWERS = ("vision_model", "connector", "vision_tower", "multi_modal_projector", "vqmodel")


class NativeVision(Vision):
    def __init__(self, hf_model: Any, processor: Any, decoder: NativeDecoder) -> None:
        """`hf_model` has had its text layers taken by `decoder`."""
        self._model, self._as_ids = hf_model.model, hf_model.config.model_type == "chameleon"
        for name in _TOWERS:
            if hasattr(self._model, name):
                getattr(self._model, name).to(decoder.device)
        if self._as_ids:  # its pictures become ids, which it must not write as text
            mapping, tokenizer = self._model.vocabulary_mapping, processor.tokenizer
            decoder.banned = torch.tensor(mapping.image_tokens, dtype=torch.long).to(decoder.device)
            self.closing_ids = (tokenizer.sep_token_id,) if tokenizer.sep_token else ()
        super().__init__(processor, mapping.image_token_id if self._as_ids else hf_model.config.image_token_id)

    def embed(self, ids: list[int], picture: Picture, decoder: Decoder) -> tuple[Tensor, None]:
        embeddings = decoder.tokens(torch.tensor(ids, device=decoder.device))
        pixels = torch.from_numpy(picture.pixels).to(decoder.device, decoder.dtype)
        if self._as_ids:
            patches = decoder.tokens(self._model.get_image_tokens(pixels)[0].long())
        else:
            features = self._model.get_image_features(pixels, return_dict=True).pooler_output
            patches = torch.cat([part.reshape(-1, part.shape[-1]) for part in features]).to(decoder.dtype)
        embeddings[picture.positions] = patches
        return embeddings, None
