"""The processes that `accelerate launch` has started, if any. They need not share a disk."""

import os
from datetime import timedelta
from typing import TypeVar

import torch

T = TypeVar("T")

PATIENCE = timedelta(days=1)  # one that has finished its share waits for the others


class Processes:
    def __init__(self) -> None:
        """It also makes this process's own GPU the current one, so it comes before the model is loaded."""
        self.index, self.count = 0, 1
        if int(os.environ.get("WORLD_SIZE", "1")) > 1:
            from accelerate import PartialState

            state = PartialState(cpu=not torch.cuda.is_available(), timeout=PATIENCE)
            self.index, self.count = state.process_index, state.num_processes

    @property
    def is_main(self) -> bool:
        return self.index == 0

    def gather(self, local: list[T]) -> list[T]:
        """Every process's items, once all have got here."""
        if self.count == 1:
            return local
        from accelerate.utils import gather_object

        return gather_object(local)
