"""The calculator."""

import json

import pytest
from cases import BUILT_IN
from oracle import ids

import kvdemo
from kvdemo import Lane, Request
from kvdemo.cli import main
from kvdemo.eval.cache_size import SHAPES, scale_lane, shape_of

LLAMA_8B = SHAPES["Llama 3.1 8B"]
WIDE = (3, 2, 64)  # the shape of llama-wide
ENTRY_BYTES = 2 * 64 * 2


def computed_and_measured(lane, tokens, model):
    """The bytes per head of the calculator, and of a real run's `size`."""
    request = Request(context_ids=ids(tokens), question_ids=[9], lanes=[lane], max_new_tokens=1, drift=False)
    [real], deployment = kvdemo.run(request, model).lanes, scale_lane(lane, WIDE, tokens, 5)
    heads = 5 * WIDE[0] * WIDE[1]
    assert deployment.full_bytes == heads * tokens * ENTRY_BYTES
    return deployment.lane_bytes / heads, real.size * tokens * ENTRY_BYTES


@pytest.mark.parametrize("amount", [{"ratio": 0.7}, {"budget": 20}, {"budget": 1}, {"budget": 999}], ids=str)
@pytest.mark.parametrize("name", BUILT_IN)
def test_the_calculator_gives_a_real_runs_size(name, amount, tiny):
    computed, measured = computed_and_measured(Lane(name, **amount), 203, tiny("llama-wide"))
    rounds_its_own_way = name in ("prefixkv", "pyramidkv", "kvzip", "attention_matching") and amount != {"budget": 1}
    assert computed == pytest.approx(measured, abs=2 * ENTRY_BYTES if rounds_its_own_way else 1e-6)


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize(
    ("name", "amount", "tokens"),
    [
        ("kivi", {}, 203),
        ("kivi", {}, 20),
        ("snapkv", {"ratio": 0.5}, 203),
        ("streaming_llm", {"budget": 20}, 203),
    ],
)
def test_the_calculator_counts_scales_and_the_unquantised_residual(name, amount, tokens, bits, tiny):
    computed, measured = computed_and_measured(Lane(name, **amount, options={"bits": bits}), tokens, tiny("llama-wide"))
    assert computed == pytest.approx(measured)


@pytest.mark.parametrize("name", ["knorm", "adakv", "attention_matching"])
def test_where_the_scores_decide_what_is_quantised_the_calculator_is_close(name, tiny):
    computed, measured = computed_and_measured(Lane(name, 0.5, options={"bits": 4}), 1000, tiny("llama-wide"))
    assert computed == pytest.approx(measured, rel=0.03)


def test_a_profile_sets_the_size_in_place_of_the_ratio_on_any_shape(tiny):
    lane = Lane("prefixkv", 0.1, options={"profile": [0.9, 0.5, 0.85]})
    computed, measured = computed_and_measured(lane, 200, tiny("llama-wide"))
    assert computed == pytest.approx(measured, abs=ENTRY_BYTES)
    deployment = scale_lane(lane, LLAMA_8B, 32_768, 1)
    assert deployment.lane_bytes / deployment.full_bytes == pytest.approx(0.25, abs=1e-4)


@pytest.mark.parametrize("tokens", [8192, 1_000_000_000])
def test_a_budget_does_not_grow_with_the_context(tokens):
    text = str(scale_lane(Lane("snapkv", budget=20), LLAMA_8B, tokens, 1))
    assert text.startswith("2.6 MB against") and "20 kept per head" in text and "removed" not in text


@pytest.mark.parametrize("number", [1e308, 10**400, float("inf"), float("nan"), 0, -1, 1.5, "", None, "many", True, []])
def test_the_calculator_refuses_an_absurd_number_in_words_with_its_limit(number):
    for name, limit, arguments in [
        ("tokens", "1,000,000,000", (LLAMA_8B, number, 1)),
        ("batch", "1,000,000", (LLAMA_8B, 1, number)),
        ("head_dim", "1,000,000", ((32, 8, number), 1, 1)),
    ]:
        with pytest.raises(
            kvdemo.RequestError, match=rf"^{name} must be a whole number from 1 to {limit}, not .{{1,61}}$"
        ):
            scale_lane(Lane("kivi"), *arguments)


def test_the_size_command_prints_json_and_states_its_limit(capsys):
    flags = ["size", "--model", "Llama 3.1 8B", "--ratio", "75%", "--json", "--tokens"]
    assert main([*flags, "8192"]) == 0
    assert json.loads(capsys.readouterr().out) == {"full_bytes": 2**30, "lane_bytes": 2**28}
    assert main([*flags, "1e308"]) == 2 and "1 to 1,000,000,000, not 1e+308" in capsys.readouterr().err


SHAPE = {"num_hidden_layers": 32, "num_attention_heads": 64, "hidden_size": 4096}


@pytest.mark.parametrize(
    ("config", "shape"),
    [
        ({"n_layer": 12, "n_head": 12, "n_embd": 768}, (12, 12, 64)),
        ({"text_config": SHAPE | {"num_key_value_heads": 8.0, "head_dim": None}}, (32, 8, 64)),
        (SHAPE | {"multi_query": True, "num_kv_heads": 64}, (32, 1, 64)),
        (SHAPE | {"multi_query": True, "new_decoder_architecture": True, "num_kv_heads": 8}, (32, 8, 64)),
        (SHAPE | {"multi_query_group_num": 2, "kv_channels": 128}, (32, 2, 128)),
    ],
)
def test_the_calculator_reads_each_way_of_stating_a_shape(config, shape):
    assert shape_of(config)[:3] == shape


@pytest.mark.parametrize(
    "change",
    [
        {"hidden_size": "4096"},
        {"num_hidden_layers": 1e308},
        {"num_key_value_heads": -8},
        {"text_config": [1]},
        {"kv_lora_rank": 512},
    ],
)
def test_the_calculator_names_the_field_that_it_cannot_use(change):
    with pytest.raises(kvdemo.RequestError, match=next(iter(change))):
        shape_of(SHAPE | change)
