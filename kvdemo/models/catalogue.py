"""The models that the page offers. The first of each list is the default."""

import os

from kvdemo.schema.request import DEFAULT_MODEL

VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
# Small enough that four lanes stream briskly on a laptop. GPT-2 shows learned positions and Deep-Thinking.
CPU_MODELS = (
    DEFAULT_MODEL,
    "HuggingFaceTB/SmolLM2-360M-Instruct",
    VISION_MODEL,
    "openai-community/gpt2",
)
# None is gated, and all fit one GPU slice together. The first is the largest that has run with real weights.
GPU_MODELS = (
    "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    "Qwen/Qwen2.5-1.5B-Instruct",
    "Qwen/Qwen3-1.7B",
    DEFAULT_MODEL,
    VISION_MODEL,
    "openai-community/gpt2",
)


def listed_models(gpu: bool) -> list[str]:
    """KVDEMO_MODELS if it is set, else the list for this kind of machine."""
    chosen = [name.strip() for name in os.environ.get("KVDEMO_MODELS", "").split(",") if name.strip()]
    return list(dict.fromkeys(chosen)) or list(GPU_MODELS if gpu else CPU_MODELS)
