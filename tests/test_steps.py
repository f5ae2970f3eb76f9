"""Work that is no generator, such as a transformers model's pass, still pauses like one."""

import threading

import pytest
import torch

from kvdemo.steps import finish, from_callbacks, pause


def modes():
    return torch.is_inference_mode_enabled(), torch.is_grad_enabled()


@pytest.mark.parametrize("inside", [False, True])
def test_torch_s_modes_do_not_pass_between_the_work_and_its_caller(inside):
    def work(take):
        with torch.inference_mode(inside):
            take(pause())
            return modes()

    steps = from_callbacks(work)
    with torch.inference_mode(not inside):
        next(steps)
        assert modes() == (not inside, inside)
        assert finish(steps) == (inside, not inside)
        assert modes() == (not inside, inside)
    assert modes() == (False, True)


def test_work_that_is_given_up_is_unwound_and_a_failure_reaches_the_caller():
    unwound = threading.Event()

    def endless(take):
        try:
            while True:
                take(pause())
        finally:
            unwound.set()

    steps = from_callbacks(endless)
    next(steps)
    steps.close()
    assert unwound.wait(30)
    with pytest.raises(ZeroDivisionError):
        finish(from_callbacks(lambda take: 1 / 0))


def test_two_backward_passes_can_take_turns():
    def gradient(power, take):
        leaves = [torch.tensor(2.0, requires_grad=True) for _ in range(3)]
        for leaf in leaves:
            leaf.register_hook(lambda _: take(pause()))
        return sum(map(float, torch.autograd.grad(sum(leaf**power for leaf in leaves), leaves)))

    both = [from_callbacks(lambda take, power=power: gradient(power, take)) for power in (2, 3)]
    for steps in both * 2:
        next(steps)
        assert modes() == (False, True)
    assert list(map(finish, both)) == [12, 36]
