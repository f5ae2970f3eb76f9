"""Makes tests/data/kvpress-recent.json.gz. kvpress needs an older transformers, so it has an environment of its own:

python3 -m venv kvpress-env && kvpress-env/bin/pip install kvpress==0.5.5
kvpress-env/bin/python benchmarks/kvpress_reference.py
"""

import base64
import gzip
import json
from importlib.metadata import version
from pathlib import Path

import kvpress
import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

DATA = Path(__file__).parent / "data"
MODEL, NEW_TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 8
PRESSES = {
    "lagkv": kvpress.LagKVPress,
    "cur": kvpress.CURPress,
    "compactor": kvpress.CompactorPress,
    "kvzip_plus": lambda ratio: kvpress.KVzipPress(ratio, kvzip_plus_normalization=True),
    "kvgrad": kvpress.KVgradPress,
    "think_keys": kvpress.ThinKPress,
    "chunkkv": lambda ratio: kvpress.ChunkKVPress(kvpress.SnapKVPress(ratio)),
    "criticalkv": lambda ratio: kvpress.CriticalKVPress(kvpress.SnapKVPress(ratio)),
    "merging": lambda ratio: kvpress.MergingPress(kvpress.SnapKVPress(ratio)),
    "chunkkv:scorer=keydiff": lambda ratio: kvpress.ChunkKVPress(kvpress.KeyDiffPress(ratio)),
    "criticalkv:scorer=cur": lambda ratio: kvpress.CriticalKVPress(kvpress.CURPress(ratio)),
    "merging:scorer=keydiff": lambda ratio: kvpress.MergingPress(kvpress.KeyDiffPress(ratio)),
}


def cases():
    """A short text, and one that is long enough for several of LagKV's partitions and of KVgrad's replays."""
    short = json.loads(gzip.decompress((DATA / "kvpress-open.json.gz").read_bytes()))["cases"][0]
    first, second = map(json.loads, (DATA / "needles.jsonl").read_text().splitlines()[:2])
    yield "short", short["context"], short["question"], (0.25,)
    yield "long", f"{first['context']}\n\n{second['context']}", first["question"], (0.5, 0.75)


def prompt_ids(tokenizer, context, question):
    turn = [{"role": "user", "content": f"{context}\n{question}"}]
    text = tokenizer.apply_chat_template(turn, add_generation_prompt=True, tokenize=False)
    end = text.index(context) + len(context)
    return [tokenizer.encode(part, add_special_tokens=False) for part in (text[:end], text[end:])]


def prefill(model, ids):
    cache = DynamicCache()
    model.model(input_ids=torch.tensor([ids]), past_key_values=cache)
    return cache


def mask_of(model, cache, full):
    """[layer, kv_head, position]. A press either masks entries, or gathers keys that can be found in the full cache."""
    masks = []
    for layer, pruned, whole in zip(model.model.layers, cache.layers, full.layers, strict=True):
        mask = torch.ones(whole.keys.shape[1:3], dtype=torch.bool)
        if (masked := getattr(layer.self_attn, "masked_key_indices", None)) is not None:
            mask[masked[1], masked[2]] = False
        elif pruned.keys.shape != whole.keys.shape:
            distances = torch.cdist(pruned.keys[0], whole.keys[0], compute_mode="donot_use_mm_for_euclid_dist")
            mask = (~mask).scatter(1, distances.argmin(2), True)
        masks.append(mask)
    return torch.stack(masks)


def own_causal_mask(module, positional, named):
    """ChunkKV's layers can differ in length, and transformers makes one mask for all."""
    fresh, past = named["hidden_states"].shape[1], named["past_key_values"].get_seq_length(module.layer_idx)
    return positional, named | {
        "attention_mask": torch.ones(fresh, past + fresh, dtype=torch.bool).tril(past)[None, None]
    }


def answer(model, cache, ids, position):
    hooks = [
        layer.self_attn.register_forward_pre_hook(own_causal_mask, with_kwargs=True) for layer in model.model.layers
    ]
    tokens, logprobs, margins = [], [], []
    for _ in range(NEW_TOKENS):
        positions = position + torch.arange(len(ids))[None]
        best = model(torch.tensor([ids]), past_key_values=cache, position_ids=positions).logits[0, -1]
        best = best.log_softmax(0).topk(2)
        position, ids = position + len(ids), [int(best.indices[0])]
        tokens += ids
        logprobs.append(float(best.values[0]))
        margins.append(float(best.values[0] - best.values[1]))
    for hook in hooks:
        hook.remove()
    return {"answer_ids": tokens, "answer_logprobs": logprobs, "answer_margins": margins}


@torch.no_grad()
def main():
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32"),
        AutoTokenizer.from_pretrained(MODEL),
    )
    results = []
    for name, context, question, ratios in cases():
        context_ids, question_ids = prompt_ids(tokenizer, context, question)
        full, runs = prefill(model, context_ids), []
        for lane, ratio in ((lane, ratio) for lane in PRESSES for ratio in ratios):
            torch.manual_seed(0)  # Compactor draws its sketches from torch's global generator
            with PRESSES[lane](ratio)(model):
                cache = prefill(model, context_ids)
            kept = base64.b64encode(np.packbits(mask_of(model, cache, full).numpy())).decode()
            runs.append({"lane": lane, "ratio": ratio, "kept": kept})
            runs[-1] |= answer(model, cache, question_ids, len(context_ids))
            print(name, lane, ratio, repr(tokenizer.decode(runs[-1]["answer_ids"])), flush=True)
        results.append({"name": name, "context": context, "question": question, "runs": runs})
        results[-1] |= {"context_ids": context_ids, "question_ids": question_ids}
    versions = {name: version(name) for name in ("kvpress", "transformers", "torch")}
    text = json.dumps({"model": MODEL, "versions": versions, "cases": results})
    (DATA / "kvpress-recent.json.gz").write_bytes(gzip.compress(text.encode(), mtime=0))


if __name__ == "__main__":
    main()
