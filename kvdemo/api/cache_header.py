"""All that a kept cache or a chat knows besides its tensors. It is also the header of a saved one."""

from dataclasses import dataclass, field
from typing import Any

from kvdemo.models.identity import Identity
from kvdemo.parts import Quota

FORMAT, CHAT_FORMAT = 2, 1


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
    position_shift: int = 0  # see Positioning
    eviction: list[EvictionHeader] = field(default_factory=list)  # empty for a strategy that prunes only the context
    key_ratio: float = 0.0  # see Encoding
    needs_plugin: bool = False  # whether a plug-in did more than choose and change the entries
    seed: int = 0
    rope_length: int = 0  # Positioning's prompt_length; 0 stands for one more than the context
    sink_shift: int = 0  # see Eviction
    growth: tuple[float, int] | None = None  # Growth's size, and how far it has compacted
    instructions: tuple[int, int] = (0, 0)  # the positions of a conversation's system prompt, behind the document
    empty: bool = False  # it holds only the chat template's opening


@dataclass(frozen=True)
class ChatHeader:
    states: list[Header]  # the document's comes first
    done: list[int]  # the turns that each later one has read
    turns: list[list[dict[str, Any]]]
    memory: int | None
