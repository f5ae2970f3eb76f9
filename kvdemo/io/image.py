"""Pictures as phones and editors save them, turned into upright RGB."""

import base64
import binascii
import io

from PIL import Image, ImageOps, UnidentifiedImageError

from kvdemo.errors import RequestError
from kvdemo.io.capped import Abandoned, capped
from kvdemo.io.files import check_size, read_bytes
from kvdemo.io.text import describe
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


def parse_picture(data: bytes, name: object, abandoned: Abandoned = bool) -> Image.Image:
    if not data:
        raise RequestError(f"{name} is empty.")
    return capped(_parse, data, name, abandoned)


def _parse(data: bytes, name: str) -> Image.Image:
    Image.MAX_IMAGE_PIXELS = None  # this process reads nothing else
    try:
        image: Image.Image = Image.open(io.BytesIO(data), formats=FORMATS)
    except UnidentifiedImageError:
        kind = describe(data)
        if kind == "binary data" or kind.split()[-2:-1] in [[format] for format in FORMATS]:
            kind = "damaged or not a picture"
        else:
            kind += ", which cannot be read" if kind.endswith("picture") else ", not a picture"
        raise RequestError(f"{name} is {kind}. Use one of: {', '.join(FORMATS)}.") from None
    if image.width * image.height > MAX_PIXELS:
        raise RequestError(f"{name} has more than the limit of {MAX_PIXELS // 10**6} million pixels.")
    image.draft(None, (LONGEST_EDGE, LONGEST_EDGE))
    if image.mode.startswith("I"):  # 16-bit greyscale, which Pillow would clip to white
        image = image.convert("I").point(lambda level: level / 256)
    if image.mode != (mode := "RGBA" if image.has_transparency_data else "RGB"):
        image = image.convert(mode)
    image.thumbnail((LONGEST_EDGE, LONGEST_EDGE))
    image = ImageOps.exif_transpose(image).convert("RGBA")
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")


def data_uri(image: Image.Image) -> str:
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=92)
    return "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()
