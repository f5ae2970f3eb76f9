"""A document that someone brings as the context, turned into plain text."""

from dataclasses import dataclass, field

from kvdemo.files.text import parse_document


@dataclass(frozen=True)
class Document:
    text: str
    warnings: list[str] = field(default_factory=list)  # whole sentences, to be shown to the user


def read_document(data: bytes, name: object) -> Document:
    """The text of a file, without blank lines around it. `name` is what messages call the file."""
    return Document(parse_document(data, name))
