"""All that a kept cache knows besides its tensors. It is also the header of a saved one."""

from dataclasses import dataclass
from typing import Any

from kvdemo.models.identity import Identity
from kvdemo.parts import Quota

FORMAT = 2


@dataclass(frozen=True)
class EvictionHeader:
    """What holds one group of layers to its budget while decoding."""

    quota: Quota
    anchors: list[int]


@dataclass(frozen=True)
class Header:
    model: Identity
    lane: dict[str, Any]  # as in a request
    size: float
    details: dict[str, Any]
    system: str | None
    picture: bool
    tail: str  # see Prompt
    protected: int
    position_shift: int  # see Positioning
    eviction: list[EvictionHeader]  # empty for a strategy that prunes only the context
    key_ratio: float = 0.0  # see Encoding
    needs_plugin: bool = False  # whether a plug-in did more than choose and change the entries
