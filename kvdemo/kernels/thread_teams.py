"""Keeps a process to one team of torch's threads.

On Linux, GNU OpenMP gives each thread that computes a team of its own. Once the teams together outnumber the cores,
every team sleeps between operations instead of spinning. On two cores, one idle team makes a step half as slow again.
"""

import contextlib
import ctypes
import functools
import os

import torch

SOFT_PAUSE = 1


@functools.cache
def _gnu_openmp() -> ctypes.CDLL:
    return ctypes.CDLL("libgomp.so.1", os.RTLD_NOLOAD)


def end_team() -> None:
    """For a thread that is about to wait while another computes. Its own next operation starts a new team."""
    with contextlib.suppress(OSError, AttributeError):  # torch has another OpenMP here
        _gnu_openmp().omp_pause_resource_all(SOFT_PAUSE)


def work_alone() -> None:
    """From now on this thread has no team. `torch.set_num_threads` would also change every later thread."""
    if torch.get_num_threads() > 1:
        end_team()
        with contextlib.suppress(OSError, AttributeError):
            _gnu_openmp().omp_set_num_threads(1)
