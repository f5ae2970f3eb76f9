"""The text of an RTF file."""

import re

from striprtf.striprtf import rtf_to_text as strip_rtf

from kvdemo.errors import RequestError, brief
from kvdemo.io.text import check_size

MAX_RTF_BYTES = 8_000_000

# A picture's bytes, spelled in hexadecimal up to the end of their group. They are most of a file that has any.
_PICTURE_DATA = re.compile(
    r"(?<!\\)\\(pngblip|jpegblip|emfblip|wmetafile|objdata)[^{}]*(\{\\\*\\blipuid[^{}]*\}[^{}]*)?"
)


def rtf_to_text(rtf: str, name: object) -> str:
    rtf = _PICTURE_DATA.sub("", rtf)
    check_size(len(rtf), f"Without its pictures, {name}", MAX_RTF_BYTES)
    # The space changes nothing in RTF, but keeps striprtf from adding the address of each line's last link.
    rtf = rtf.replace("\\fldinst{", "\\fldinst {")
    try:
        return strip_rtf(rtf)
    except (ValueError, LookupError, TypeError, OverflowError) as error:
        raise RequestError(f"{name} is not a readable RTF file: {brief(str(error), 120)}.") from None
