"""What a model's recurrent and convolution layers carry from one token to the next."""

from torch import Tensor

# By the names of ModelSpec.state_shapes; empty for most models. A pass makes a new one, so caches can share it.
State = dict[str, Tensor]


def state_bytes(state: State) -> int:
    return sum(tensor.nbytes for tensor in state.values())
