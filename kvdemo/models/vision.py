"""Pictures into a vision model's context. Each backend has its own way to embed them."""

import copy
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import transformers
from numpy.typing import NDArray
from PIL import Image, ImageOps
from torch import Tensor
from transformers.models.auto.processing_auto import processor_class_from_name

from kvdemo.models.chat_template import ChatTemplate, Template
from kvdemo.models.decoder import Decoder

SHOWN_SIZE = (512, 512)  # of a picture that cannot be read back from the model's input
_MARKS = ("token_type_ids", "mm_token_type_ids")
_PER_TOKEN = ("input_ids", "attention_mask", *_MARKS)


@dataclass(frozen=True)
class Picture:
    inputs: dict[str, NDArray[Any]]  # what the processor made of it, by the names of the model's arguments
    type_inputs: tuple[str, ...]  # the arguments that mark the picture's tokens with a 1
    positions: list[int]  # of its tokens in the context, row by row
    grid: tuple[int, int] | None  # their rows and columns, if they form one grid
    seen: Image.Image  # the part that the model gets, in its own proportions

    @property
    def pixels(self) -> NDArray[np.float32]:
        return self.inputs["pixel_values"]


def load_processor(folder: Path) -> Any:
    """Without its part for videos, which needs torchvision."""
    named = transformers.ImageProcessingMixin.get_image_processor_dict(folder)[0].get("processor_class")
    family = type(transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False))
    whole = processor_class_from_name(named or "") or transformers.PROCESSOR_MAPPING[family]
    return for_pictures(whole).from_pretrained(folder, trust_remote_code=False)


def for_pictures(processor_class: Any) -> Any:
    parts = [part for part in processor_class.get_attributes() if part != "video_processor"]
    return type(processor_class.__name__, (processor_class,), {"get_attributes": classmethod(lambda _: parts)})


class Vision:
    has_position_axes = False  # whether a picture's tokens have positions of their own, by row and column
    closing_ids: tuple[int, ...] = ()

    def __init__(self, processor: Any, token: int) -> None:
        self._token = token
        self.processor = copy.copy(processor)  # it may be the user's
        if hasattr(processor.image_processor, "do_image_splitting"):  # tiles cost 13 times the tokens
            self.processor.image_processor = copy.copy(processor.image_processor)
            self.processor.image_processor.do_image_splitting = False
        # Some publishers give the template to the tokenizer, but a text model's own would leave the picture out.
        owners = [processor] + [processor.tokenizer] * ("image" in str(processor.tokenizer.chat_template))
        self.chat = next(
            (ChatTemplate(owner, owner.chat_template, parts=True) for owner in owners if owner.chat_template), None
        )

    def plain_template(self, picture: bool) -> Template:
        """For a model without a chat template."""
        return Template(self.processor.image_token if picture else "")

    def with_special_ids(self, template: Template) -> Template:
        """Add those that the processor would."""
        tokenizer = self.processor.tokenizer
        bos, opening_ids = tokenizer.bos_token_id, template.opening_ids
        first = opening_ids[:1] or tokenizer.encode(template.opening, add_special_tokens=False)[:1]
        if tokenizer.encode("a")[:1] == [bos] and bos not in first:
            opening_ids = bos, *opening_ids
        return replace(template, opening_ids=opening_ids, closing_ids=self.closing_ids)

    def with_picture(self, template: Template, image: Image.Image) -> tuple[Template, Picture]:
        """Put the picture's tokens in place of its mark in the opening."""
        given = self.processor(text=[template.opening], images=[[image]], add_special_tokens=False, return_tensors="pt")
        ids = [*template.opening_ids, *given["input_ids"][0].tolist()]
        if self.closing_ids and ids[-1] == self.closing_ids[0]:
            ids.pop()
        tensors = {name: value for name, value in given.items() if name not in _PER_TOKEN and isinstance(value, Tensor)}
        inputs = {name: (one.float() if one.is_floating_point() else one).numpy() for name, one in tensors.items()}
        marks, positions = tuple(name for name in _MARKS if name in given), self.find(ids)
        seen = self._restore(inputs["pixel_values"], image)
        picture = Picture(inputs, marks, positions, _grid(inputs, len(positions)), seen)
        return replace(template, opening="", opening_ids=tuple(ids)), picture

    def find(self, ids: list[int]) -> list[int]:
        """The positions that stand for a picture's patches."""
        return [position for position, token in enumerate(ids) if token == self._token]

    def _restore(self, pixels: NDArray[np.float32], original: Image.Image) -> Image.Image:
        settings = self.processor.image_processor
        if pixels.ndim < 4 or pixels.shape[-3] != 3 or math.prod(pixels.shape[:-3]) != 1:  # patches, or tiles
            return ImageOps.contain(original, SHOWN_SIZE)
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

    def embed(self, ids: list[int], picture: Picture, decoder: Decoder) -> tuple[Tensor, Tensor | None]:
        """A context's embeddings [token, hidden], and its position ids [axis, 1, token] if they have several axes."""
        raise NotImplementedError


def _grid(inputs: dict[str, NDArray[Any]], tokens: int) -> tuple[int, int] | None:
    if "image_grid_thw" in inputs:  # of patches, which are merged in squares
        _, height, width = inputs["image_grid_thw"][0].tolist()
        merged = math.isqrt(height * width // tokens)
        return height // merged, width // merged
    pixels, side = inputs["pixel_values"], math.isqrt(tokens)
    one_square = pixels.ndim >= 4 and math.prod(pixels.shape[:-3]) == 1 and pixels.shape[-1] == pixels.shape[-2]
    return (side, side) if one_square and side * side == tokens else None
