"""A kept cache or a chat as one safetensors file, which holds data and no code."""

import dataclasses
import hashlib
import json
import os
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from kvdemo.api.cache_header import CHAT_FORMAT, FORMAT, ChatHeader, Header
from kvdemo.cache.packed import Packed
from kvdemo.errors import RequestError, brief
from kvdemo.io.files import CHAT_KEY, write_file
from kvdemo.schema.migrations import lane_from_format_1
from kvdemo.validation import convert

VERSION_KEY, HEADER_KEY, CHECKSUM_KEY = "kvdemo_cache_format", "header", "sha256"


def write(path: str | os.PathLike[str], header: Header | ChatHeader, tensors: Packed) -> str:
    """Returns the checksum that the file got."""
    text = json.dumps(dataclasses.asdict(header), separators=(",", ":"))
    tensors = {name: tensor.to("cpu", copy=isinstance(header, ChatHeader)) for name, tensor in tensors.items()}
    metadata = {VERSION_KEY: str(FORMAT), HEADER_KEY: text, CHECKSUM_KEY: _checksum(text, tensors)}
    metadata |= {CHAT_KEY: str(CHAT_FORMAT)} if isinstance(header, ChatHeader) else {}
    write_file(path, save(tensors, metadata), isinstance(header, ChatHeader))
    return metadata[CHECKSUM_KEY]


def read(path: str | os.PathLike[str]) -> tuple[Header | ChatHeader, Packed, str]:
    """The header, the tensors and their checksum."""
    try:
        with _open(path) as file:
            metadata = _metadata(path, file.metadata())
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise damaged(path, str(error)) from None
    if metadata.get(CHECKSUM_KEY) != _checksum(metadata.get(HEADER_KEY, ""), tensors):
        raise damaged(path, "its checksum does not match")
    return _header(path, metadata), tensors, metadata[CHECKSUM_KEY]


def read_header(path: str | os.PathLike[str]) -> Header | ChatHeader:
    """Without the tensors, so the checksum is not looked at."""
    with _open(path) as file:
        return _header(path, _metadata(path, file.metadata()))


def damaged(path: object, how: str) -> RequestError:
    return RequestError(f"The cache {path} is damaged or was altered: {how}. Compress the text again.")


def _open(path: str | os.PathLike[str]) -> safe_open:
    if not (file := Path(path).expanduser()).is_file():
        raise RequestError(f"There is no file {path}.")
    try:
        return safe_open(file, "pt")
    except OSError as error:
        raise RequestError(f"The cache {path} cannot be read: {error}.") from None
    except SafetensorError as error:
        raise RequestError(f"{path} is cut short, damaged or not a saved cache ({error}).") from None


def _metadata(path: object, metadata: dict[str, str] | None) -> dict[str, str]:
    if not metadata or VERSION_KEY not in metadata:
        raise RequestError(f"{path} is a safetensors file, but not a cache that kvdemo saved.")
    if metadata[VERSION_KEY] not in ("1", str(FORMAT)):
        raise RequestError(
            f"The cache {path} has format {brief(metadata[VERSION_KEY])}, and this kvdemo reads up to {FORMAT}. "
            "A newer file needs an upgrade."
        )
    if metadata.get(CHAT_KEY, "1") != str(CHAT_FORMAT):
        raise RequestError(f"The chat {path} has format {brief(metadata[CHAT_KEY])}. A newer file needs an upgrade.")
    return metadata


def _header(path: object, metadata: dict[str, str]) -> Header | ChatHeader:
    try:
        kind = ChatHeader if CHAT_KEY in metadata else Header
        header = convert(json.loads(metadata.get(HEADER_KEY, "")), kind, "header", strict=False)
    except (ValueError, RecursionError) as error:
        raise damaged(path, str(error).rstrip(".")) from None
    return dataclasses.replace(header, lane=lane_from_format_1(header.lane)) if metadata[VERSION_KEY] == "1" else header


def _checksum(header: str, tensors: Packed) -> str:
    digest = hashlib.sha256(header.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.flatten().view(torch.uint8).numpy().data if tensor.numel() else b"")
    return digest.hexdigest()
