"""Gives each worker of the ZeroGPU mock the device of pretend_cuda.py, and logs what would cost a real worker time.

`spaces` packs the weights as on a Space: it writes them to the disk, frees them, and prunes the Hub's cache. So a
server that used a weight outside a worker would go wrong here too.
"""

import functools
import importlib.util
import mmap
import sys

import pretend_cuda
import torch
import torch._subclasses.schema_check_mode  # or a pretend graph would import it, and the log would blame the worker


def log(text):
    print(f"[pretend-gpu] {text}", file=sys.stderr, flush=True)


def attach(patching):
    """To the module `spaces.zero.torch.patching`."""
    patching.init = init
    patching.move = lambda callback=None: move(patching)


def init(nvidia_uuid):
    from kvdemo import kernels
    from kvdemo.attention import gpu_step

    pretend_cuda.install()
    kernels.load()  # the CPU's stand in for Triton's
    pretend_cuda.fault = lambda text: log(f"FAULT at {pretend_cuda.where()}: {text}")
    gpu_step.launch = launch
    sys.addaudithook(lambda event, details: event == "import" and log(f"the worker imports {details[0]}"))


def launch(table, partials, dtype):
    from kvdemo.kernels import tasks

    compile_once(dtype, partials.shape[2], partials.shape[3] - tasks.RESULT)
    pretend_cuda.launch(table, partials, dtype)


@functools.cache
def compile_once(*variant):
    """As a real launch does, unless Triton's cache on the disk has the variant."""
    if importlib.util.find_spec("triton"):
        from kvdemo.kernels.gpu.step_attention import compile_for

        compile_for(120, *variant)


def move(patching):
    for pack in patching.tensor_packs:
        with open(pack.path(), "rb") as file:
            packed, offset = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY), 0
        for like, size, padded in [*(entry for batch in pack.batches for entry in batch), *pack.big_tensors]:
            if size:
                flat = torch.frombuffer(packed, dtype=like.dtype, count=like.numel(), offset=offset)
            weights = pretend_cuda.mark(flat.as_strided(like.shape, like.stride()) if size else like)
            for stand_in in pack.fakes[like]:
                stand_in.data = weights
            offset += padded
        log(f"the worker moves {pack.total_size / 1e6:.0f} MB")
    for stand_in, weights in list(patching.cuda_aliases.items()):
        if weights is not None:  # made after the launch
            stand_in.data = pretend_cuda.mark(weights)
