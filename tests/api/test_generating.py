"""Stock `generate` on a compressed cache."""

import copy
import inspect
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers as hf
from cases import BUILT_IN, kivi
from oracle import ids

import kvdemo
from kvdemo.engine import sequences

CONTEXT = "The bins go out on Friday. The spare key is under the third flowerpot. " * 2
QUESTION = "Where is the key? " * 9  # more than one pass
GREEDY = {"max_new_tokens": 12, "do_sample": False, "eos_token_id": None}


def generate(cache, model, **settings):
    with cache.for_generate(model, QUESTION) as inputs:
        return model.generate(**inputs, **GREEDY | settings)[:, inputs["input_ids"].shape[1] :].tolist()


def asked(cache):
    return cache.ask(QUESTION, max_new_tokens=12, ignore_eos=True)


def equals_ask(cache, model):
    with cache.for_generate(model, QUESTION) as inputs:
        output = model.generate(**inputs, **GREEDY, return_dict_in_generate=True, output_logits=True)
    tokens, answer = output.sequences[0, -12:], asked(cache)
    assert tokens.tolist() == answer.token_ids
    assert torch.cat(output.logits).log_softmax(-1)[range(12), tokens].tolist() == pytest.approx(
        answer.logprobs, abs=2e-4
    )


@pytest.mark.parametrize("name", BUILT_IN)
def test_it_equals_ask(name, tiny, stock, monkeypatch, same_codes):
    monkeypatch.setattr(sequences, "GROWTH", 5)
    equals_ask(kvdemo.compress(tiny(), CONTEXT, name, 0.7), stock())


@pytest.mark.parametrize(
    "family", ["gemma3", "gpt2", "opt", "phi3-longrope", "gpt_oss", "deepseek_v3", "qwen3_5", "lfm2"]
)
def test_it_equals_ask_on_other_kinds_of_layer(family, tiny, stock):
    equals_ask(kvdemo.compress(tiny(family), CONTEXT, "adakv"), stock(family))


@pytest.mark.parametrize("family", ["llava", "qwen2_5_vl"])
def test_it_equals_ask_about_a_picture(family, tiny, stock, picture):
    equals_ask(kvdemo.compress(tiny(family), CONTEXT, "kvzip", image=picture), stock(family))


def test_the_savings_are_real(tiny, stock):
    model = tiny("llama-wide")
    cache = kvdemo.compress(model, ids(3000), "kvzip", 0.8, **kivi(4))
    with cache.for_generate(stock("llama-wide"), [5]) as inputs:
        stock("llama-wide").generate(**inputs, **GREEDY)
        assert inputs["cache"].get_seq_length() == 3012
        assert cache.nbytes < inputs["cache"].nbytes < 0.07 * model.cache_bytes(3000)


def test_sampling_streamers_and_stopping_criteria(tiny, stock, folder):
    cache, tokenizer = kvdemo.compress(tiny(), CONTEXT, "h2o"), hf.AutoTokenizer.from_pretrained(folder())
    torch.manual_seed(0)
    with cache.for_generate(stock(), QUESTION) as inputs:
        settings = {
            "do_sample": True,
            "num_return_sequences": 3,
            "return_dict_in_generate": True,
            "output_logits": True,
        }
        output = stock().generate(**inputs, **GREEDY | settings)
    rows, logprobs = output.sequences[:, -12:].tolist(), torch.stack(output.logits, 1).log_softmax(-1)
    assert len(set(map(tuple, rows))) == 3
    for row, own in zip(rows, logprobs, strict=True):
        assert own[range(12), row].tolist() == pytest.approx(cache.ask(QUESTION, forced_ids=row).logprobs, abs=2e-4)

    streamer, expected = hf.TextIteratorStreamer(tokenizer, skip_prompt=True, timeout=30), asked(cache).token_ids
    with cache.for_generate(stock(), QUESTION) as inputs, ThreadPoolExecutor(1) as thread:
        stop = hf.StoppingCriteriaList([hf.MaxLengthCriteria(inputs["input_ids"].shape[1] + 7)])
        writing = thread.submit(stock().generate, **inputs, **GREEDY, streamer=streamer, stopping_criteria=stop)
        assert "".join(streamer) == tokenizer.decode(expected[:7])
    assert writing.result()[0, -7:].tolist() == expected[:7]


def test_the_model_may_have_another_precision_and_settings_of_its_own(tiny, folder):
    model = hf.AutoModelForCausalLM.from_pretrained(folder(), dtype=torch.bfloat16)
    model.generation_config.update(cache_implementation="static", use_cache=False)
    cache = kvdemo.compress(tiny(), CONTEXT, "kvzip")
    [tokens] = generate(cache, model)
    assert sum(cache.ask(QUESTION, forced_ids=tokens).logprobs) > sum(asked(cache).logprobs) - 4


def snapshot(model):
    modules = [(module, dict(vars(module)), copy.copy(module._forward_hooks)) for module in model.modules()]
    return modules, model.config.to_dict(), model.config._attn_implementation, list(hf.AttentionInterface())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"num_beams": 2}, "beam search"),
        ({"prompt_lookup_num_tokens": 3}, "prompt-lookup"),
        ({"use_cache": False}, "use_cache=False"),
        ({"output_attentions": True, "return_dict_in_generate": True}, "output_attentions"),
        ({"max_new_tokens": 900}, "limit of 1024"),
    ],
)
def test_what_it_cannot_do_is_refused_and_the_model_is_left_as_it_was(settings, message, tiny, stock):
    model = stock("gpt2")
    cache, before = kvdemo.compress(tiny("gpt2"), CONTEXT * 5, "knorm"), snapshot(model)
    with pytest.raises(kvdemo.RequestError, match=message):
        generate(cache, model, **settings)
    assert snapshot(model) == before
    assert generate(cache, model) == [asked(cache).token_ids]


@torch.no_grad()
def test_blocks_overlap_and_other_calls_are_untouched(tiny, stock):
    model, tokens = stock(), torch.tensor([ids(9)])
    caches = [kvdemo.compress(tiny(), CONTEXT, name, 0.9) for name in ("window", "knorm")]
    logits, signature, before = model(tokens).logits, inspect.signature(model.forward), snapshot(model)
    blocks = [cache.for_generate(model, QUESTION) for cache in caches]
    inputs = [block.__enter__() for block in blocks]
    assert torch.equal(model(tokens).logits, logits) and inspect.signature(model.forward) == signature
    for cache, block, own in zip(caches, blocks, inputs, strict=True):  # the first is closed first
        assert model.generate(**own, **GREEDY)[0, -12:].tolist() == asked(cache).token_ids
        with pytest.raises(kvdemo.RequestError, match="have been used"):
            model.generate(**own, **GREEDY)
        block.__exit__(None, None, None)
    assert snapshot(model) == before


def test_inputs_are_refused_outside_their_block_and_another_model_by_name(tiny, stock, folder):
    cache = kvdemo.compress(tiny(), CONTEXT, "knorm")
    with cache.for_generate(stock(), QUESTION) as inputs:
        pass
    with pytest.raises(kvdemo.RequestError, match="only inside their for_generate block"):
        stock().generate(**inputs, **GREEDY)
    with pytest.raises(kvdemo.RequestError, match=f"{folder('llama-yarn')} is another model"):
        generate(cache, stock("llama-yarn"))


@pytest.mark.parametrize("chunk", [1, 4])
@pytest.mark.parametrize("name", ["h2o", "tova", "streaming_llm"])
def test_reading_the_question_in_chunks_changes_no_token(name, chunk, tiny, stock):
    cache = kvdemo.compress(tiny(), CONTEXT, name, 0.7)
    assert generate(cache, stock(), prefill_chunk_size=chunk) == [asked(cache).token_ids]
