"""KIVI's storage: keys quantised per channel and values per token, in groups of 32, packed into bytes.

The newest positions, since the last multiple of 32, wait in full precision. Each slot points at the
row of key scales that it was quantised with, so an evicted slot is reused without touching its neighbours.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from kvdemo.cache.memory import Memory
from kvdemo.cache.store import Layout, Span, Store
from kvdemo.sizes import GROUP, quantised_below, value_group


class PackedStore(Store):
    def __init__(self, layout: Layout, memory: Memory) -> None:
        super().__init__(layout, memory)
        assert layout.bits
        self.bits, dim = layout.bits, layout.head_dim
        self.width = value_group(dim)
        self.boundary = quantised_below(layout.seen)
        self._first_groups = -(-layout.held.clamp(max=self.boundary) // GROUP)
        self._groups = self._first_groups + layout.end // GROUP - layout.seen // GROUP
        # The last row of each table takes the writes of entries that are evicted before their group fills.
        self.codes = memory.zeros((2, self.entries + 1, -(-dim * self.bits // 8)), torch.uint8)
        self.key_scales = memory.zeros((int(self._groups.sum()) + 1, 2, dim), torch.float16)
        self.value_scales = memory.zeros((self.entries + 1, dim // self.width, 2), torch.float16)
        layers, heads = layout.capacity.shape
        self.recent = memory.zeros((layers, 2, heads, GROUP, dim), layout.dtype)
        self.tensors += [self.codes, self.key_scales, self.value_scales, self.recent]

    def open(self) -> None:
        super().open()
        self._group_starts = self._groups.flatten().cumsum(0).view(self._groups.shape) - self._groups
        self._next_group = (self._group_starts + self._first_groups).to(self.device)
        self.group_of = torch.zeros(self.entries + 1, dtype=torch.int32, device=self.device)
        self._shifts = torch.arange(0, 8, self.bits, dtype=torch.uint8, device=self.device)[:, None]
        widest = int(self.layout.capacity.sum(1).max())
        self._unpacked = torch.zeros((2, widest + 1, self.layout.head_dim), dtype=self.layout.dtype, device=self.device)
        self._recent_rows = torch.zeros((*self.starts.shape, GROUP), dtype=torch.long, device=self.device)

    def fill(self, layer: int, span: Span, keys: Tensor, values: Tensor, positions: Tensor) -> None:
        for offset, head in enumerate(range(span.heads.start, span.heads.stop)):
            old, held = int((positions[offset] < self.boundary).sum()), int(self.layout.held[layer, head])
            fresh = torch.stack([keys[offset], values[offset]])
            self.recent[layer, :, head].index_copy_(1, positions[offset, old:held].long() % GROUP, fresh[:, old:held])
            if old:
                slots = torch.arange(-(-old // GROUP) * GROUP, device=self.device).view(-1, GROUP)
                groups = slots[:, 0] // GROUP + int(self._group_starts[layer, head])
                rows = slots + span.start + offset * span.capacity
                self._quantise(fresh[:, slots.clamp(max=old - 1)], rows, slots < old, groups)

    def views(self, layer: int, span: Span) -> tuple[Tensor, Tensor]:
        first = self.spans[layer][0].start
        keys, values = self._unpacked[:, span.start - first : span.stop - first].unflatten(1, (-1, span.capacity))
        return keys.mT, values

    def bind(self, length: int) -> None:
        self._fresh_index = torch.zeros(length, dtype=torch.long, device=self.device)

    def claim(self, slots: Tensor, positions: Tensor, first: int) -> None:
        start = first % GROUP
        torch.arange(start, start + slots.shape[-1], out=self._fresh_index)  # passes never cross a group's end
        rows, alive = self._recent_entries(positions)
        self._recent_rows.copy_(torch.where(alive, rows - self.starts[:, :1, None], self._unpacked.shape[1] - 1))

    def update(self, layer: int, fresh: Tensor) -> None:
        self.recent[layer].index_copy_(2, self._fresh_index, fresh)
        rows = slice(self.spans[layer][0].start, self.spans[layer][-1].stop)
        keys, values = self._unpacked[:, : rows.stop - rows.start]
        codes = (self.codes[:, rows, None] >> self._shifts) & (2**self.bits - 1)
        key_codes, value_codes = codes.flatten(2)[..., : self.layout.head_dim].float()
        step, low = self.key_scales.index_select(0, self.group_of[rows]).float().unbind(1)
        keys.copy_(low.addcmul(key_codes, step))
        step, low = self.value_scales[rows, :, :, None].float().unbind(2)
        values.copy_(low.addcmul(value_codes.unflatten(1, (-1, self.width)), step).flatten(1))
        self._unpacked.index_copy_(1, self._recent_rows[layer].flatten(), self.recent[layer].flatten(1, 2))

    def settle(self, positions: Tensor, seen: int) -> None:
        if seen < self.boundary + GROUP:
            return
        rows, alive = self._recent_entries(positions)
        entries = self.recent.transpose(0, 1).flatten(1, 2)
        self._quantise(entries, rows.flatten(0, 1), alive.flatten(0, 1), self._next_group.flatten())
        self._next_group += 1
        self.boundary += GROUP

    def _recent_entries(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """For each full-precision position, [layer, kv_head, 32]: its row in the storage, and whether it is held."""
        place = (positions - self.boundary).long()
        place = place.masked_fill((place < 0) | (place >= GROUP), GROUP)
        slots = torch.full((*place.shape[:2], GROUP + 1), -1, device=self.device)
        slots = slots.scatter_(2, place, torch.arange(place.shape[2], device=self.device).expand_as(place))[..., :GROUP]
        return slots + self.starts[..., None], slots >= 0

    def _quantise(self, entries: Tensor, rows: Tensor, alive: Tensor, groups: Tensor) -> None:
        """Store entries [2, group, 32, d] in `rows` [group, 32], with their key scales in `groups` [group]."""
        keys, values = entries.float()
        rows = torch.where(alive, rows, self.entries).flatten()
        dead = ~alive[..., None]
        low = keys.masked_fill(dead, torch.inf).amin(1, keepdim=True).nan_to_num(posinf=0)
        high = keys.masked_fill(dead, -torch.inf).amax(1, keepdim=True).nan_to_num(neginf=0)
        key_codes, step, low = self._encode(keys, low, high)
        self.key_scales[groups] = torch.cat([step, low], 1)
        self.group_of[rows] = groups[:, None].expand(-1, GROUP).flatten().int()

        values = values.flatten(0, 1).unflatten(1, (-1, self.width))
        value_codes, step, low = self._encode(values, *values.aminmax(dim=2, keepdim=True))
        self.value_scales[rows] = torch.cat([step, low], 2)

        codes = torch.stack([key_codes.flatten(0, 1), value_codes.flatten(1)])
        codes = F.pad(codes, (0, -codes.shape[2] % len(self._shifts))).unflatten(2, (len(self._shifts), -1))
        self.codes[:, rows] = (codes << self._shifts).sum(2, dtype=torch.uint8)

    def _encode(self, x: Tensor, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        top = 2**self.bits - 1
        step, low = ((high - low) / top).half(), low.half()
        codes = ((x - low) / step.float().clamp(min=1e-12)).round().clamp(0, top)
        return codes.to(torch.uint8), step, low
