"""Pictures into a vision model's context, as one square grid of tokens."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageOps
from torch import Tensor
from transformers import AutoProcessor

from kvdemo.models.native.decoder import Decoder
from kvdemo.models.tokenizer import MARKER, Template, with_fixed_date

_TOWERS = ("vision_model", "connector", "vision_tower", "multi_modal_projector", "vqmodel")


@dataclass(frozen=True)
class Picture:
    pixels: NDArray[np.float32]
    positions: list[int]  # of its tokens in the context, row by row
    seen: Image.Image  # the part that the model gets, in its own proportions

    @property
    def side(self) -> int:
        return math.isqrt(len(self.positions))


class Vision:
    def __init__(self, stock: Any, folder: Path, decoder: Decoder) -> None:
        """`stock` has had its text layers taken by `decoder`."""
        self._model = stock.model
        self._family = stock.config.model_type
        self.processor = AutoProcessor.from_pretrained(folder, trust_remote_code=False)
        for name in _TOWERS:
            if hasattr(self._model, name):
                getattr(self._model, name).to(decoder.device)
        if self._family == "chameleon":  # its pictures become ids, which it must not write as text
            mapping = self._model.vocabulary_mapping
            self._token = mapping.image_token_id
            decoder.banned = torch.tensor(mapping.image_tokens, dtype=torch.long).to(decoder.device)
        else:
            self._token = stock.config.image_token_id
        if hasattr(self.processor.image_processor, "do_image_splitting"):  # tiles cost 13 times the tokens
            self.processor.image_processor.do_image_splitting = False

    def _wrap(self, picture: bool) -> tuple[str, str]:
        if not self.processor.chat_template:
            return self.processor.image_token if picture else "", ""
        content = [{"type": "image"}] * picture + [{"type": "text", "text": MARKER}]
        text = self.processor.apply_chat_template(
            [{"role": "user", "content": content}],
            chat_template=with_fixed_date(self.processor.chat_template),
            add_generation_prompt=True,
        )
        opening, closing = text.split(MARKER)
        return opening, closing

    def template(self, image: Image.Image | None) -> tuple[Template, Picture | None]:
        """The prompt's frame, with the picture's tokens in its opening."""
        opening, closing = self._wrap(image is not None)
        tokenizer = self.processor.tokenizer
        bos = [tokenizer.bos_token_id] if tokenizer.encode("a")[:1] == [tokenizer.bos_token_id] else []
        if tokenizer.bos_token and opening.startswith(tokenizer.bos_token):
            bos = []
        closing_ids = (tokenizer.sep_token_id,) if self._family == "chameleon" and tokenizer.sep_token else ()
        if image is None:
            return Template(opening, closing, tuple(bos), closing_ids), None
        inputs = self.processor(text=[opening], images=[[image]], add_special_tokens=False, return_tensors="pt")
        ids = bos + inputs["input_ids"][0].tolist()
        if closing_ids and ids[-1] == closing_ids[0]:
            ids.pop()
        pixels = inputs["pixel_values"].float().numpy()
        return Template("", closing, tuple(ids), closing_ids), Picture(
            pixels, self.find(ids), self._restore(pixels, image)
        )

    def find(self, ids: list[int]) -> list[int]:
        """The positions that stand for a picture's patches."""
        return [position for position, token in enumerate(ids) if token == self._token]

    def _restore(self, pixels: NDArray[np.float32], original: Image.Image) -> Image.Image:
        settings = self.processor.image_processor
        array = pixels.reshape(pixels.shape[-3:]).transpose(1, 2, 0)
        if settings.do_normalize:
            array = array * np.array(settings.image_std) + np.array(settings.image_mean)
        if settings.do_rescale:
            array = array / settings.rescale_factor
        seen = Image.fromarray(array.round().clip(0, 255).astype(np.uint8))
        if getattr(settings, "do_center_crop", False):
            return seen
        # The whole picture was stretched to a square. Stretched back, the grid of patches still lies right.
        return seen.resize(ImageOps.contain(original, seen.size).size)

    def embed(self, picture: Picture, decoder: Decoder) -> Tensor:
        """[patch, hidden]."""
        pixels = torch.from_numpy(picture.pixels).to(decoder.device, decoder.dtype)
        if self._family == "chameleon":
            return decoder.tokens(self._model.get_image_tokens(pixels)[0].long())
        features = self._model.get_image_features(pixels, return_dict=True).pooler_output
        return torch.cat([part.reshape(-1, part.shape[-1]) for part in features]).to(decoder.dtype)
