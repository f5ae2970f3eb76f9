"""Peak memory of a stretch of code, above what was in use before it."""

import contextlib
import ctypes
import gc
import re
from pathlib import Path

import torch


def _status(field: str) -> int:
    match = re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    assert match
    return int(match[1]) * 1024


def process_peak() -> int:
    """The most resident memory that this process has had, with the pages of files that it has mapped. Linux only."""
    return _status("VmHWM")


def return_free_memory() -> None:
    """Collect garbage, and have glibc give its free pages back."""
    gc.collect()
    with contextlib.suppress(OSError, AttributeError):
        ctypes.CDLL("libc.so.6").malloc_trim(0)


class Peak:
    """Allocated tensors on a GPU; the resident set on Linux; unknown elsewhere."""

    def __init__(self, device: torch.device) -> None:
        self._cuda = device.type == "cuda"
        self._before: int | None = None
        return_free_memory()
        if self._cuda:
            torch.cuda.reset_peak_memory_stats()
            self._before = torch.cuda.memory_allocated()
        else:
            with contextlib.suppress(OSError):
                Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
                self._before = _status("VmRSS")

    def read(self) -> int | None:
        if self._before is None:
            return None
        return (torch.cuda.max_memory_allocated() if self._cuda else process_peak()) - self._before
