"""Without a GPU, a recorder of operations stands in for a CUDA graph, and a watcher for its profiler."""

import sys

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

# They wait for the device, or bring in data from the host.
SYNCHRONISING = ("_local_scalar_dense", "item", "nonzero", "masked_select", "equal", "is_nonzero", "lift_fresh")


class Recorder(TorchDispatchMode):
    """Like a graph, it replays the same operations on the same tensors, and runs no Python of the model's."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        assert function.overloadpacket.__name__ not in SYNCHRONISING, function
        result = function(*args, **kwargs or {})
        self.calls.append((function, args, kwargs or {}, result))
        return result

    def replay(self, output):
        made = {}
        for function, args, kwargs, result in self.calls:
            args, kwargs = tree_map_only(torch.Tensor, lambda x: made.get(id(x), x), (args, kwargs))
            fresh = function(*args, **kwargs)
            made.update(zip(map(id, tree_leaves(result)), tree_leaves(fresh), strict=True))
        return made[id(output)]


def record(function):
    with Recorder() as recorder:
        output = function()
    return lambda: recorder.replay(output)


def innermost_frame():
    """The running code of kvdemo, if any. A path cannot tell, because a clone's own folder is called kvdemo too."""
    frame = sys._getframe(1)
    while frame and not frame.f_globals.get("__name__", "").startswith("kvdemo."):
        frame = frame.f_back
    return frame


# These compute a few numbers in float64, always on the CPU.
FLOAT64_ON_THE_HOST = {
    "kvdemo.cache.formats.codebook",
    "kvdemo.cache.formats.rotation",
    *(f"kvdemo.strategies.{name}" for name in ("chunkkv", "compactor", "random", "deep_thinking")),
}


class Watcher(TorchDispatchMode):
    """Notes where float64 is made on a device, and the most numbers in any one tensor there."""

    def __init__(self, device):
        super().__init__()
        self.device, self.float64, self.most = device, set(), 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and tensor.device.type == self.device:
                self.most = max(self.most, tensor.untyped_storage().nbytes() // tensor.itemsize)
                if tensor.dtype == torch.float64:
                    self.float64.add(innermost_frame().f_globals["__name__"])
        return result
