"""vLLM's fp8 cache as it is without calibration."""

from kvdemo.parts import E4M3, Format, register
from kvdemo.strategies.common.bases import Quantised


@register
class FP8(Quantised):
    name = title = "fp8"
    idea = "Store fewer bits or channels"
    paper = "https://docs.vllm.ai/en/latest/features/quantization/quantized_kvcache/"
    summary = "vLLM's 8-bit cache: keeps every token, with each number rounded to an 8-bit float."

    @classmethod
    def formats(cls, bits: int) -> tuple[Format, Format]:
        return E4M3(), E4M3()
