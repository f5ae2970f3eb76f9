"""The text layer of a PDF."""

import io
import unicodedata

import pypdf

from kvdemo.errors import RequestError
from kvdemo.limits import MAX_CHARACTERS

_LIGATURES = {code: unicodedata.normalize("NFKC", chr(code)) for code in range(0xFB00, 0xFB07)}  # as TeX sets fi


def read_pages(data: bytes, name: object) -> list[str]:
    """Each page's text, empty where it has none. A file locked only against editing opens with no password."""
    pages, characters = [], 0
    try:
        for page in pypdf.PdfReader(io.BytesIO(data)).pages:
            pages.append(page.extract_text().translate(_LIGATURES).strip())
            characters += len(pages[-1])
            if characters > MAX_CHARACTERS:
                raise RequestError(f"{name} has more than the limit of {MAX_CHARACTERS:,} characters.")
    except RequestError:
        raise
    except pypdf.errors.FileNotDecryptedError:
        raise RequestError(f"{name} is protected by a password. Save a copy without one.") from None
    except Exception as error:  # a damaged file can fail anywhere in the parser
        raise RequestError(f"{name} is not a readable PDF: {error}.") from None
    return pages
