"""Pictures as phones and editors save them, turned into upright RGB."""

import base64
import binascii
import io
import warnings

import numpy as np
from PIL import Image, ImageOps

from kvdemo.errors import RequestError
from kvdemo.io.filetype import UNKNOWN, describe, identify
from kvdemo.io.text import check_size, read_bytes
from kvdemo.limits import MAX_PIXELS

FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
LONGEST_EDGE = 2048  # no supported model reads finer


def is_inline(source: str) -> bool:
    return source.startswith("data:")


def read_picture(source: str) -> Image.Image:
    """Open a file path or a base64 `data:` URI."""
    if not is_inline(source):
        return parse_picture(read_bytes(source), source)
    check_size(len(source) * 3 // 4, "The picture")
    try:
        return parse_picture(base64.b64decode(source.partition(",")[2]), "The picture")
    except (binascii.Error, UnicodeError) as error:
        raise RequestError(f"The picture's data URI is not valid base64: {error}.") from None


def parse_picture(data: bytes, name: object) -> Image.Image:
    if not data:
        raise RequestError(f"{name} is empty.")
    too_large = RequestError(f"{name} has more than the limit of {MAX_PIXELS // 10**6} million pixels.")
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image: Image.Image = Image.open(io.BytesIO(data), formats=FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise too_large
        image.draft(None, (LONGEST_EDGE, LONGEST_EDGE))
        image = _to_rgb(ImageOps.exif_transpose(image))
    except RequestError:
        raise
    except Image.DecompressionBombError:
        raise too_large from None
    except (OSError, ValueError, SyntaxError):
        raise RequestError(f"{name} is {_why_unreadable(data)}. Use one of: {', '.join(FORMATS)}.") from None
    image.thumbnail((LONGEST_EDGE, LONGEST_EDGE))
    return image


def _why_unreadable(data: bytes) -> str:
    media_type = identify(data).media_type
    family, _, subtype = media_type.partition("/")
    if media_type == UNKNOWN or subtype.upper() in FORMATS:
        return "damaged or not a picture"
    return describe(data, media_type) + (", which cannot be read" if family == "image" else ", not a picture")


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # 16-bit greyscale, which Pillow would clip to white
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def data_uri(image: Image.Image) -> str:
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=92)
    return "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()
