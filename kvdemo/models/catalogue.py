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
# A new ZeroGPU worker moves all of these to the GPU, on a visitor's quota, whichever one was asked for. So there is one
# large model. The others add 1 GB to its 3.4, and serve links that were made on a laptop, pictures and Deep-Thinking.
SPACE_MODELS = ("HuggingFaceTB/SmolLM2-1.7B-Instruct", DEFAULT_MODEL, VISION_MODEL, "openai-community/gpt2")
# With a GPU of one's own, a model costs nothing until it is chosen. None is gated.
GPU_MODELS = (SPACE_MODELS[0], "Qwen/Qwen2.5-1.5B-Instruct", "Qwen/Qwen3-1.7B", *SPACE_MODELS[1:])


def listed_models(gpu: bool, zero_gpu: bool = False) -> list[str]:
    """KVDEMO_MODELS if it is set, else the list for this kind of machine."""
    chosen = [name.strip() for name in os.environ.get("KVDEMO_MODELS", "").split(",") if name.strip()]
    return list(dict.fromkeys(chosen)) or list(SPACE_MODELS if zero_gpu else GPU_MODELS if gpu else CPU_MODELS)
