"""A strategy that lets a test hold a run at an exact token, and break it there."""

import os
import signal
import time
from pathlib import Path

import torch

import kvdemo
from kvdemo.parts import Policy, Scorer
from kvdemo.parts.recipes import Recipe

FOLDER = Path(os.environ["GATE_FOLDER"])


class Waiting(Policy):
    def priority(self, slots):
        (FOLDER / "seen").write_text(str(slots.seen))
        while (order := (FOLDER / "order").read_text()).isdecimal() and slots.seen >= int(order):
            time.sleep(0.01)
        if order == "out of memory":
            raise torch.OutOfMemoryError("CUDA out of memory")
        if order == "die":
            os.kill(os.getpid(), signal.SIGKILL)
        return super().priority(slots)


@kvdemo.register
class Gate(kvdemo.Evicting):
    name = "gate"

    def recipe(self):
        return Recipe(Scorer(), policy=Waiting())


@kvdemo.register
class Logged(kvdemo.Evicting):
    """Notes each layer that it scores, in whichever process."""

    name = "logged"

    def score(self, layer):
        with (FOLDER / "scored").open("a") as log:
            log.write("x")
        return layer.keys.norm(dim=-1)
