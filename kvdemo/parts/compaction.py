"""The part that lets a cache stay small as it grows."""

from dataclasses import dataclass

from kvdemo.parts.base import Part


@dataclass(frozen=True, kw_only=True)
class Compaction(Part):
    """Applies its recipe again to each stretch of new text, behind what is already compressed.

    The scorer's `rescore` and the rewrite then get a reader of that stretch, with only `layers` and `probes`.
    """

    whole: int = 4096  # a longer context is read in chunks
    chunk: int = 1024
    block: int = 192  # so many tokens of questions and answers are compacted at a time
    newest: int = 32  # those that wait for the next block
