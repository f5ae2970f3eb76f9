"""What a GPU would do, on tests/pretend_cuda.py: no tensor on the wrong device, and few launches and waits."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from cases import BUILT_IN

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    here = Path(__file__).parent
    command = [sys.executable, here / "pretend_session.py", tmp_path_factory.mktemp("models")]
    paths = os.pathsep.join(map(str, here.parents[:2]))
    settings = os.environ | {"PYTHONPATH": paths, "KVDEMO_KERNELS": "plain"}  # the CPU then takes the same paths
    done = subprocess.run(command, env=settings, capture_output=True, text=True, check=False)
    assert not done.returncode, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.parametrize("strategy", BUILT_IN)
def test_every_strategy_keeps_to_the_device_and_answers_as_on_the_cpu(strategy, found):
    run = found["strategies"][strategy]
    assert (run["faults"], run["mode"]) == ([], "cuda graph")
    if strategy == "auto":  # its fit turns the last bit of a sum into other codes, which must be as good
        assert run["drift"][0] == pytest.approx(run["drift"][1], rel=0.15)
    else:
        assert run["logprobs"][0] == pytest.approx(run["logprobs"][1], abs=0.02)


def test_a_step_of_four_lanes_with_their_maps_waits_twice(found):
    assert 0 < found["step"]["waits"] <= 2


@pytest.mark.parametrize("strategy", ["auto", "attention_matching", "adakv"])
def test_eight_times_the_heads_take_few_more_launches_and_waits(strategy, found):
    few, many = found[strategy]
    assert many["launches"] <= 1.2 * few["launches"] and many["waits"] <= 1.2 * few["waits"]
