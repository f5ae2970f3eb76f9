"""Where caches get their memory."""

import torch
from hypothesis import given
from hypothesis import strategies as st
from oracle import ids

import kvdemo
from kvdemo.cache.memory import Arena, Memory


def test_storage_is_not_allocated_token_by_token(tiny, monkeypatch):
    calls, zeros = [], Memory.zeros
    monkeypatch.setattr(Memory, "zeros", lambda self, *args: calls.append(self.device.type) or zeros(self, *args))
    counts = []
    for steps in (2, 80):
        calls.clear()
        kvdemo.run({"context_ids": ids(30), "max_new_tokens": steps, "ignore_eos": True}, tiny())
        counts.append(calls.count("cpu"))
    assert counts[0] == counts[1] > 0


@given(st.lists(st.tuples(st.integers(1, 3000), st.booleans()), max_size=30))
def test_arena_leases_never_overlap(moves):
    arena, leases = Arena(8192, torch.device("cpu")), []
    for size, release in moves:
        if release and leases:
            arena.release(leases.pop(size % len(leases)))
        if lease := arena.lease(size):
            leases.append(lease)
        assert leases
        cells = [cell for lease in leases for cell in range(lease.start, lease.start + len(lease.block))]
        assert len(cells) == len(set(cells)) and max(cells) < 8192
