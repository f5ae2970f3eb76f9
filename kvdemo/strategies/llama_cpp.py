"""llama.cpp's cache types. Their codes are in cache/formats, as the CPU kernels read them."""

from kvdemo.parts import KEY_ROTATION, VALUE_ROTATION, Format, Q4Blocks, Q8Blocks, register
from kvdemo.strategies.common.bases import Quantised


@register
class Q8(Quantised):
    name = title = "q8_0"
    idea = "Store fewer bits or channels"
    paper = "https://github.com/ggml-org/llama.cpp/pull/21038"
    summary = "llama.cpp's 8-bit cache: keeps every token, rotated and stored in blocks of 32 with one scale each."

    @classmethod
    def formats(cls, bits: int) -> tuple[Format, Format]:
        return Q8Blocks(rotation=KEY_ROTATION), Q8Blocks(rotation=VALUE_ROTATION)


@register
class Q4(Quantised):
    name = title = "q4_0"
    idea = "Store fewer bits or channels"
    paper = "https://github.com/ggml-org/llama.cpp/pull/21038"
    summary = "llama.cpp's 4-bit cache: keeps every token, rotated and stored in blocks of 32 with one scale each."

    @classmethod
    def formats(cls, bits: int) -> tuple[Format, Format]:
        return Q4Blocks(rotation=KEY_ROTATION), Q4Blocks(rotation=VALUE_ROTATION)
