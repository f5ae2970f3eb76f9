"""The calculator."""

import json

import pytest
import tiny as tiny_models
import torch
import transformers as hf
from cases import BUILT_IN, kivi
from oracle import ids

import kvdemo
from kvdemo import Lane, Request
from kvdemo.calculator.configs import shape_of
from kvdemo.calculator.deployment import scale_lane
from kvdemo.calculator.shapes import SHAPES, Layers, read_shape
from kvdemo.cli import main

LLAMA_8B = SHAPES["Llama 3.1 8B"]
WIDE = [Layers("full", 3, 2, 64, 64)]  # the shape of llama-wide
ENTRY_BYTES = 2 * 64 * 2


def computed_and_measured(lane, tokens, model):
    """The bytes per head of the calculator, and of a real run's `size`."""
    request = Request(context_ids=ids(tokens), question_ids=[9], lanes=[lane], max_new_tokens=1, drift=False)
    [real], deployment = kvdemo.run(request, model).lanes, scale_lane(lane, WIDE, tokens, 5)
    heads = 5 * 3 * 2
    assert deployment.full_bytes == heads * tokens * ENTRY_BYTES
    return deployment.lane_bytes / heads, real.size * tokens * ENTRY_BYTES


@pytest.mark.parametrize("amount", [{"ratio": 0.7}, {"budget": 20}, {"budget": 1}, {"budget": 999}], ids=str)
@pytest.mark.parametrize("name", BUILT_IN)
def test_the_calculator_gives_a_real_runs_size(name, amount, tiny):
    amount = {"ratio": 0.3} if name == "think_keys" and "budget" in amount else amount
    tokens = 200 if name == "chunkkv" else 203  # the calculator takes the last chunk for a whole one
    computed, measured = computed_and_measured(Lane(name, **amount), tokens, tiny("llama-wide"))
    uneven = ("prefixkv", "pyramidkv", "kvzip", "kvzip_plus", "kvgrad", "attention_matching", "auto")
    rounds_its_own_way = name in uneven and amount != {"budget": 1}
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
    computed, measured = computed_and_measured(Lane(name, **amount, options=kivi(bits)), tokens, tiny("llama-wide"))
    assert computed == pytest.approx(measured)


@pytest.mark.parametrize("name", ["knorm", "adakv", "attention_matching"])
def test_where_the_scores_decide_what_is_quantised_the_calculator_is_close(name, tiny):
    computed, measured = computed_and_measured(Lane(name, 0.5, options=kivi(4)), 1000, tiny("llama-wide"))
    assert computed == pytest.approx(measured, rel=0.03)


@pytest.mark.parametrize("name", ["full", "snapkv", "streaming_llm", "h2o", "auto", "q4_0", "kivi", "think_keys"])
def test_the_calculator_counts_the_question_and_the_answer_as_a_run_does(name, tiny):
    lane = Lane(name, 0.75)
    request = Request(context_ids=ids(200), question_ids=ids(41), forced_ids=ids(60), lanes=[lane], drift=False)
    [real] = kvdemo.run(request, tiny("llama-wide")).lanes
    assert scale_lane(lane, WIDE, 200, 1, new_tokens=100).held_bytes == pytest.approx(real.held_bytes, rel=0.01)


def test_a_profile_sets_the_size_in_place_of_the_ratio_on_any_shape(tiny):
    lane = Lane("prefixkv", 0.1, options={"profile": [0.9, 0.5, 0.85]})
    computed, measured = computed_and_measured(lane, 200, tiny("llama-wide"))
    assert computed == pytest.approx(measured, abs=ENTRY_BYTES)
    deployment = scale_lane(lane, LLAMA_8B, 32_768, 1)
    assert deployment.lane_bytes / deployment.full_bytes == pytest.approx(0.25, abs=1e-4)


@pytest.mark.parametrize("tokens", [8192, 1_000_000_000])
def test_a_budget_does_not_grow_with_the_context(tokens, capsys):
    main(
        ["size", "--model", "llama-3.1-8b", "--strategy", "snapkv:budget=20", "--tokens", str(tokens), "--memory", "1"]
    )
    text = capsys.readouterr().out
    assert "any number" in text
    assert (
        text.startswith("36.2 MB against")
        and "alone take 2.6 MB" in text
        and "20 kept per head" in text
        and "removed" not in text
    )


@pytest.mark.parametrize("number", [1e308, 10**400, float("inf"), float("nan"), 0, -1, 1.5, "", None, "many", True, []])
def test_the_calculator_refuses_an_absurd_number_in_words_with_its_limit(number):
    for name, limit, arguments in [("tokens", "1,000,000,000", (number, 1)), ("batch", "1,000,000", (1, number))]:
        with pytest.raises(
            kvdemo.RequestError, match=rf"^{name} must be a whole number from 1 to {limit}, not .{{1,61}}$"
        ):
            scale_lane(Lane("kivi"), LLAMA_8B, *arguments)
    if number is not True:
        with pytest.raises(kvdemo.RequestError, match="key_width"):
            read_shape([{"kind": "full", "count": 1, "kv_heads": 1, "key_width": number, "value_width": 1}])


def test_the_size_command_prints_json_and_states_its_limit(capsys):
    flags = ["size", "--model", "Llama 3.1 8B", "--strategy", "knorm", "--ratio", "75%", "--json", "--tokens"]
    assert main([*flags, "8192"]) == 0
    assert json.loads(capsys.readouterr().out).items() >= {"full_bytes": 2**30, "lane_bytes": 2**28}.items()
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
    assert shape_of(config) == [Layers("full", *shape, shape[2])]


@pytest.mark.parametrize(
    "change",
    [
        {"hidden_size": "4096"},
        {"num_hidden_layers": 1e308},
        {"num_key_value_heads": -8},
        {"text_config": [1]},
        {"kv_lora_rank": "512"},
    ],
)
def test_the_calculator_names_the_field_that_it_cannot_use(change):
    with pytest.raises(kvdemo.RequestError, match=next(iter(change))):
        shape_of(SHAPE | change)


FOUR, COMMON = tiny_models.FOUR_LAYERS, tiny_models.COMMON
MAMBA_2 = {"mamba_n_heads": 8, "mamba_d_head": 12, "mamba_d_state": 6, "mamba_n_groups": 2, "mamba_chunk_size": 8}
MIXED = ["linear_attention", "full_attention"] * 2
SHARING = FOUR | {
    "num_kv_shared_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 7,
}
SHARING |= {"head_dim": 16, "vocab_size_per_layer_input": 261, "hidden_size_per_layer_input": 8}
CONFIGS = tiny_models.CONFIGS | {
    "gemma3n": lambda: hf.Gemma3nTextConfig(**SHARING, activation_sparsity_pattern=[0.0] * 4),
    "gemma4-shared": lambda: hf.Gemma4TextConfig(**SHARING, global_head_dim=32),
    "llama4": lambda: hf.Llama4TextConfig(
        **FOUR, attention_chunk_size=8, head_dim=16, num_local_experts=2, intermediate_size_mlp=32
    ),
    "falcon": lambda: hf.FalconConfig(**COMMON, hidden_size=32, num_hidden_layers=2, num_attention_heads=4),
    "bamba": lambda: hf.BambaConfig(**FOUR, **MAMBA_2, attn_layer_indices=[1]),
    "granite-hybrid": lambda: hf.GraniteMoeHybridConfig(
        **FOUR, **MAMBA_2, layer_types=MIXED, shared_intermediate_size=8
    ),
    "falcon_h1": lambda: hf.FalconH1Config(**FOUR, **MAMBA_2, mamba_d_ssm=96),
    "jamba": lambda: hf.JambaConfig(
        **FOUR, attn_layer_period=2, attn_layer_offset=1, num_experts=2, use_mamba_kernels=False
    ),
    "nemotron_h": lambda: hf.NemotronHConfig(
        **FOUR,
        hybrid_override_pattern="M-*M",
        mamba_num_heads=8,
        mamba_head_dim=4,
        n_groups=2,
        ssm_state_size=6,
        head_dim=16,
    ),
    "kimi_linear": lambda: hf.KimiLinearConfig(
        **FOUR | {"num_key_value_heads": 6} | tiny_models.LATENT | tiny_models.EXPERTS,
        layer_types=MIXED,
        linear_num_heads=2,
        linear_head_dim=8,
        num_experts=4,
    ),
    "mamba": lambda: hf.MambaConfig(**COMMON, hidden_size=16, num_hidden_layers=2),
}


@pytest.mark.parametrize("family", CONFIGS)
def test_the_full_cache_is_what_stock_transformers_holds(family):
    config, held = CONFIGS[family](), 0
    published, cache = json.loads(config.to_json_string()), hf.DynamicCache(config=config)
    with torch.no_grad():
        hf.AutoModelForCausalLM.from_config(config).eval()(torch.tensor([ids(40)] * 2), cache=cache, use_cache=True)
    for layer in cache.layers:
        states = [state for name in ("conv_states", "recurrent_states") for state in getattr(layer, name, {}).values()]
        tensors = [getattr(layer, "keys", None), getattr(layer, "values", None), *states]
        held += sum(tensor.numel() for tensor in tensors if tensor is not None)
    figures = scale_lane(Lane("full"), shape_of(published), 40, 2).figures()
    assert figures["full_bytes"] == 2 * held == sum(row["full_bytes"] for row in figures["breakdown"])


@pytest.mark.parametrize("family", ["gpt_oss", "deepseek_v3", "qwen3_5", "gemma4"])
@pytest.mark.parametrize("lane", [Lane("q4_0"), Lane("knorm", size=0.3, options={"keys": "fp8"})], ids=["q4_0", "size"])
def test_every_kind_of_layer_takes_formats_and_sizes_as_in_a_run(family, lane, tiny):
    request = Request(context_ids=ids(200), question_ids=[9], lanes=[lane], max_new_tokens=1, drift=False)
    deployment = scale_lane(lane, shape_of(CONFIGS[family]().to_dict()), 200, 1)
    assert deployment.lane_bytes / deployment.full_bytes == pytest.approx(
        kvdemo.run(request, tiny(family)).lanes[0].size
    )


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("gpt-oss 120B", {"text_config": {"model_type": "gpt_oss"}}),
        ("DeepSeek V3", {"text_config": {"model_type": "deepseek_v3"}}),
        ("Qwen3.5 9B", {"text_config": {"model_type": "qwen3_5_text"}}),
        ("Gemma 3n E4B", {"text_config": {"model_type": "gemma3n_text"}}),
        (
            "Gemma 3 4B",
            {
                "text_config": {
                    "model_type": "gemma3_text",
                    "hidden_size": 2560,
                    "num_hidden_layers": 34,
                    "sliding_window": 1024,
                }
            },
        ),
    ],
)
def test_built_in_shapes_are_those_of_configs_that_leave_out_their_defaults(name, config):
    assert shape_of(config) == SHAPES[name]


@pytest.mark.parametrize("name", ["Llama 3.1 8B", "gpt-oss 20B", "Qwen3.5 9B", "DeepSeek V3"])
def test_one_more_token_or_user_than_fits_does_not(name, capsys):
    flags = ["--model", name, "--keys", "q8_0", "--values", "q4_0", "--tokens", "9000", "--batch", "3"]
    assert main(["size", *flags, "--memory", "7.5 GiB", "--json"]) == 0
    figures = json.loads(capsys.readouterr().out)
    for key, lane in (("full_fits", Lane("full")), ("lane_fits", Lane("q8_0", options={"values": "q4_0"}))):
        tokens, users = figures[key]["tokens"], figures[key]["users"]
        sizes = [(tokens, 3), (9000, users), (tokens + 1, 3), (9000, users + 1)]
        fits = [scale_lane(lane, SHAPES[name], *size).held_bytes <= 7.5 * 2**30 for size in sizes]
        assert fits == [True, True, False, False]


def test_the_size_command_lists_its_shapes_and_words_its_refusals(capsys):
    assert main(["size", "--list"]) == 0
    assert "12 sliding layers (8 × 64, window 128), 12 full layers (8 × 64)" in capsys.readouterr().out
    for flags, words in [
        (["--model", "Llama 9"], "--list"),
        (["--memory", "lots"], "such as 24GB"),
        (["--strategy", "q4_0", "--size", "0.1"], "28.1%"),
    ]:
        assert (
            main(["size", *["--model", "Mistral 7B"] * ("--model" not in flags), *flags]) == 2
            and words in capsys.readouterr().err
        )


def test_a_layer_of_an_unknown_type_is_refused_and_not_guessed():
    with pytest.raises(kvdemo.RequestError, match="indexed_attention"):
        shape_of(SHAPE | {"layer_types": ["indexed_attention"] * 32})


@pytest.mark.parametrize("family", ["llama", "gpt2", "mamba", "gemma3n", "llava"])
@pytest.mark.parametrize("stated", [{}, {"num_hidden_layers": 2}, {"hidden_size": 64, "num_attention_heads": 4}])
def test_a_config_without_its_shape_is_refused_and_not_sized_from_its_familys_defaults(family, stated):
    with pytest.raises(kvdemo.RequestError, match="does not state its layers, heads and hidden size"):
        shape_of({"model_type": family} | stated)


def test_a_text_model_nested_under_another_name_is_refused_and_not_taken_for_the_default():
    with pytest.raises(kvdemo.RequestError, match="does not state its layers"):
        shape_of({"model_type": "qwen2_5_omni", "thinker_config": {"text_config": SHAPE}})
