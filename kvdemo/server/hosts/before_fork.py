"""What a Space does once, as it starts. Each ZeroGPU worker is a fork, and would repeat it on a visitor's quota."""

import importlib.util
import logging
import os
from collections.abc import Sequence

import spaces
import torch

from kvdemo import kernels
from kvdemo.attention.gpu_check import WIDEST
from kvdemo.models import hub
from kvdemo.models.model import Model


def prepare(models: Sequence[Model]) -> None:
    if any(hub.is_read_only(model.name) for model in models):
        # At launch, `spaces` deletes any weights' file that it has unmapped. A refusal would end the launch.
        spaces.config.Config.zerogpu_mmap_autoprune_pattern = os.devnull
    if torch.version.cuda and kernels.allowed("triton") and importlib.util.find_spec("triton"):
        try:
            _compile_kernels(models)
        except Exception as failure:  # a worker then tries again, and falls back to torch
            logging.getLogger(__name__).warning("The Triton kernel could not be compiled at the start: %r", failure)


def _compile_kernels(models: Sequence[Model]) -> None:
    """Into Triton's cache on the disk. No GPU is attached yet, but `spaces` knows which card the workers will get."""
    from kvdemo.kernels.gpu.step_attention import compile_for

    major, minor = torch.cuda.get_device_capability()
    for model in models:
        for spec in (group.spec for group in model.spec.groups if group.spec.key_width <= WIDEST):
            compile_for(10 * major + minor, model.decoder.dtype, spec.group, spec.key_width)
