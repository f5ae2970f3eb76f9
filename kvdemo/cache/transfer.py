"""Moving tensors between the host and a device.

Each wait for a GPU leaves it idle, so these wait as little as they can.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def upload(data: Tensor | Sequence[Any], device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """The data on the device. CUDA queues the copy behind its other work, and the host goes on."""
    tensor = data if isinstance(data, Tensor) else torch.tensor(data, dtype=dtype or torch.long)
    return tensor.to(device, dtype, non_blocking=device.type == "cuda")


def download(tensors: Sequence[Tensor]) -> list[NDArray[Any]]:
    """Each as an array on the host, for one wait in all."""
    remote = [tensor for tensor in tensors if not tensor.is_cpu]
    if not remote:
        return [tensor.numpy() for tensor in tensors]
    data = torch.cat([tensor.flatten().contiguous().view(torch.uint8) for tensor in remote if tensor.numel()]).cpu()
    pieces = iter(np.split(data.numpy(), np.cumsum([tensor.nbytes for tensor in remote])))

    def arrived(tensor: Tensor) -> NDArray[Any]:
        return next(pieces).copy().view(str(tensor.dtype).removeprefix("torch.")).reshape(tensor.shape)

    return [tensor.numpy() if tensor.is_cpu else arrived(tensor) for tensor in tensors]
