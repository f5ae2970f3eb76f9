"""The header of a saved cache or chat, and the ways from a checkpoint to it and back."""

from dataclasses import dataclass, field, replace
from typing import Any

import torch

from kvdemo.api.cache_info import CacheInfo
from kvdemo.cache.packed import Packed, PackedCache
from kvdemo.engine.checkpoint import Checkpoint, Compression, Growth
from kvdemo.engine.eviction import Eviction
from kvdemo.engine.phrases import Phrases
from kvdemo.engine.protected import Protected
from kvdemo.engine.sizes import growth_size
from kvdemo.models.decoder import Positioning
from kvdemo.models.identity import Identity
from kvdemo.models.prompt import frame, framed
from kvdemo.parts import Quota
from kvdemo.validation import plain

FORMAT, CHAT_FORMAT = 2, 1
CONTEXT_IDS = "context_ids"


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


def to_saved(info: CacheInfo, checkpoint: Checkpoint) -> tuple[Header, Packed]:
    """Of a packed checkpoint."""
    stored, eviction, growth, protected = (
        checkpoint.stored,
        checkpoint.eviction,
        checkpoint.growth,
        checkpoint.protected,
    )
    assert isinstance(stored, PackedCache)
    header = Header(
        model=info.model.identity,
        lane=plain(info.lane.lane),
        size=checkpoint.compression.size,
        details=checkpoint.compression.details,
        system=info.system,
        picture=info.picture,
        tail=info.tail,
        protected=protected.opening,
        position_shift=checkpoint.positioning.shift,
        eviction=[EvictionHeader(quota, eviction.anchors[at]) for at, quota in eviction.quotas.items()]
        if eviction
        else [],
        key_ratio=stored.encoding.key_ratio,
        needs_plugin=info.needs_plugin,
        seed=info.seed,
        rope_length=checkpoint.positioning.prompt_length,
        sink_shift=eviction.shift if eviction else 0,
        growth=(growth.size, growth.compacted) if growth else None,
        instructions=(protected.start, protected.stop),
        empty=info.empty,
    )
    return header, stored.tensors | {CONTEXT_IDS: torch.tensor(checkpoint.ids, dtype=torch.int32)}


def from_saved(info: CacheInfo, header: Header, tensors: Packed) -> Checkpoint:
    """A packed checkpoint on the model's device, in its precision.

    What does not fit raises a ValueError or KeyError.
    """
    model, recipe, decoder, ids = info.model, info.lane.recipe, info.model.decoder, tensors[CONTEXT_IDS]
    if ids.ndim != 1 or ids.dtype != torch.int32 or ((ids < 0) | (ids >= model.vocabulary)).any():
        raise ValueError("its context is not a list of this model's ids")
    n, length, encoding = (
        len(ids),
        header.rope_length or len(ids) + 1,
        replace(recipe.encoding, key_ratio=header.key_ratio),
    )
    checkpoint = Checkpoint(
        model.spec,
        Positioning(length, decoder.rope(length), header.position_shift),
        protected := Protected(header.protected, *header.instructions),
        ids.tolist(),
        PackedCache(tensors, model.spec, encoding, n, decoder.dtype, decoder.device).unpacked(),
        compression=Compression(None, header.size, header.details, header.protected),
    )
    if recipe.policy:
        groups = [(group.layers, saved) for group, saved in zip(model.spec.groups, header.eviction, strict=True)]
        if any(len(layers) != len(saved.anchors) for layers, saved in groups):
            raise ValueError("its anchors are not those of this model's layers")
        quotas, anchors = {at: saved.quota for at, saved in groups}, {at: saved.anchors for at, saved in groups}
        checkpoint.eviction = Eviction(recipe.policy, quotas, anchors, protected, shift=header.sink_shift)
    if recipe.compaction:
        size, compacted = header.growth or (growth_size(model.spec, recipe, n, info.lane.target), n)
        prompt = framed(model, frame(model, header.system, header.picture), None, checkpoint.ids, [], header.system, "")
        checkpoint.growth = Growth.of(recipe, size, Phrases.of(model, prompt, header.seed), protected, compacted)
    return info.kept(checkpoint).packed()
