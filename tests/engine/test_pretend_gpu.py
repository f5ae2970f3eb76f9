"""What a GPU would do, on tests/pretend_cuda.py: no tensor on the wrong device, and few launches and waits."""

from pathlib import Path

import pytest
from cases import BUILT_IN
from oracle import printed_json

pytestmark = [pytest.mark.slow, pytest.mark.kernels]
pytest.importorskip("triton")


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    return printed_json(Path(__file__).with_name("pretend_session.py"), tmp_path_factory.mktemp("models"))


@pytest.mark.parametrize("strategy", BUILT_IN)
def test_every_strategy_keeps_to_the_device_and_answers_as_on_the_cpu(strategy, found):
    run = found["strategies"][strategy]
    assert (run["faults"], run["mode"], run["kernel"]) == ([], "cuda graph", "triton")
    if strategy == "auto":  # its fit turns the last bit of a sum into other codes, which must be as good
        assert run["drift"][0] == pytest.approx(run["drift"][1], rel=0.15)
    else:
        assert run["logprobs"][0] == pytest.approx(run["logprobs"][1], abs=0.02)


def test_a_step_of_four_lanes_with_their_maps_waits_twice(found):
    assert 0 < found["step"]["waits"] <= 2
    assert 0 < found["rounding_step"]["waits"] <= 2


@pytest.mark.parametrize("strategy", ["auto", "attention_matching", "adakv"])
def test_eight_times_the_heads_take_few_more_launches_and_waits(strategy, found):
    few, many = found[strategy]
    assert many["launches"] <= 1.2 * few["launches"] and many["waits"] <= 1.2 * few["waits"]


def test_a_change_of_ratio_a_long_answer_and_another_text_capture_nothing_new(found):
    assert found["captures"] == [1, 0, 0, 0]


def test_a_model_that_is_already_on_the_gpu_gets_graphs_with_no_copy_of_its_weights(found):
    loaded = found["loaded"]
    assert (loaded["timing"]["mode"], loaded["timing"]["kernel"]) == ("cuda graph", "triton")
    assert loaded["logprobs"][0] == pytest.approx(loaded["logprobs"][1], abs=1e-3)
    assert loaded["shared"] and "have changed" in loaded["refusal"]
