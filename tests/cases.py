"""Strategies and requests that several tests share."""

from oracle import ids

from kvdemo.schema.registry import available, named_formats
from kvdemo.strategies.common.bases import Rolling


def kivi(bits):
    """The options that store a lane's survivors in KIVI's format."""
    return {"keys": "kivi", "values": "kivi", "bits": bits} if bits else {}


FORMAT_NAMES = ["f16", *named_formats()]
BUILT_IN = list(available())
SIZED = [name for name, cls in available().items() if cls().follows_ratio]
# Those whose ratio is of the entries, and not of the memory, the channels or the chunks. Those that score again in
# blocks are in test_rescoring.py.
EVICTING = [name for name in SIZED if name not in ("auto", "think_keys", "chunkkv", "decoding", "rkv")]
ROLLING = [name for name, cls in available().items() if issubclass(cls, Rolling)]

# A lane for each kind of storage and eviction, with the ratio moving both ways.
NAMES = ("full", "streaming_llm", "h2o", "prefixkv", "adakv", "attention_matching", "kivi")
REQUEST = {
    "context_ids": ids(80),
    "question_ids": ids(4, 1),
    "lanes": [*({"strategy": name} for name in NAMES), {"strategy": "window", "options": kivi(4)}],
    "max_new_tokens": 24,
    "ignore_eos": True,
    "ratio_changes": [{"step": 7, "ratio": 0.8}, {"step": 15, "ratio": 0.2}],
}
# The other formats and refits. They need heads as wide as those of "llama-wide".
FORMATS = [{"strategy": name} for name in ("q8_0", "q4_0", "fp8", "turboquant")] + [{"strategy": "auto", "ratio": 0.6}]
FORMATS += [{"strategy": "think_keys", "options": options} for options in ({}, {"keys": "q8_0"})]
