"""The slow, obvious way: transformers over the whole sequence, with dropped entries masked."""

import json
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers as hf
from transformers.masking_utils import eager_mask

from kvdemo.engine.allocation import Allocation
from kvdemo.engine.decode import Run
from kvdemo.engine.lane_plan import resolve_lane
from kvdemo.engine.plan import resolve
from kvdemo.engine.scheduler import stream_run
from kvdemo.engine.shared_context import SharedContext
from kvdemo.engine.tracer import Tracer
from kvdemo.parts.ranking import Budget, Ranking
from kvdemo.schema.events import Step
from kvdemo.schema.lane import Lane
from kvdemo.schema.request import Request
from kvdemo.steps import finish


def ids(count, seed=0):
    return random.Random(seed).choices(range(5, 260), k=count)


def stock(folder, loader=hf.AutoModelForCausalLM):
    return loader.from_pretrained(folder, attn_implementation="eager", dtype=torch.float32).eval()


@torch.no_grad()
def masked_run(model, tokens, visible=None, **inputs):
    """Log-probabilities [position, vocabulary] and attention [layer, head, query, key].

    `visible` is [layer, kv_head, query, key]; it comes on top of the model's own mask.
    """
    attention = {}

    def hide(module, args, kwargs):
        if visible is not None:
            heads = model.config.num_attention_heads
            shown = visible[module.layer_idx].repeat_interleave(heads // visible.shape[1], 0)
            kwargs["attention_mask"] = torch.where(shown, kwargs["attention_mask"], -torch.inf)
        return args, kwargs

    def keep(module, args, output):
        attention[module.layer_idx] = output[1][0]

    modules = [m for m in model.modules() if type(m).__name__.endswith("Attention") and hasattr(m, "layer_idx")]
    hooks = [m.register_forward_pre_hook(hide, with_kwargs=True) for m in modules]
    hooks += [m.register_forward_hook(keep) for m in modules]
    logits = model(torch.tensor([tokens]), use_cache=False, **inputs).logits[0]
    for hook in hooks:
        hook.remove()
    return logits.log_softmax(-1), torch.stack([attention[layer] for layer in sorted(attention)])


def as_mask(table, length):
    mask = torch.zeros(len(table), len(table[0]), length, dtype=torch.bool)
    for layer, heads in enumerate(table):
        for head, positions in enumerate(heads):
            mask[layer, head, positions] = True
    return mask


def fed(report, lane):
    return report.context_ids + report.question_ids + lane.token_ids[:-1]


def pruned_once(report, lane):
    """What each query may see in a lane that prunes the context and nothing else."""
    n, total = len(report.context_ids), len(fed(report, lane))
    kept = as_mask(lane.kept, n)
    visible = torch.ones(*kept.shape[:2], total, total, dtype=torch.bool)
    visible[:, :, n:, :n] = kept[:, :, None]
    return visible


def chosen(logprobs, lane):
    """The oracle's log-probabilities of the lane's tokens."""
    count = len(lane.token_ids)
    return logprobs[-count:][range(count), lane.token_ids].tolist()


def traced(model, request, **settings):
    """Run as the page does. Returns all events, the report, and each lane's frames."""
    plan = resolve(model, Request.from_dict(request))
    events = list(stream_run(Run(model, plan, tracer=Tracer(model.spec, plan, **settings))))
    tokens = [token for event in events if isinstance(event, Step) for token in event.tokens]
    frames = [[token.frame for token in tokens if token.lane == lane] for lane in range(len(plan.request.lanes))]
    return events, events[-1].report, frames


def same(report, alone):
    for ours, theirs in zip(report.lanes, alone.lanes, strict=True):
        assert (ours.token_ids, ours.final_kept, ours.cache_bytes) == (
            theirs.token_ids,
            theirs.final_kept,
            theirs.cache_bytes,
        )
        assert ours.logprobs == pytest.approx(theirs.logprobs, abs=1e-4)
        assert ours.kl == pytest.approx(theirs.kl, abs=1e-4)


def prefixkv_mask(scores, ratio, **options):
    """PrefixKV's recipe, and its mask for the scores [layer, 1, n]."""
    recipe = resolve_lane(Lane("prefixkv", options=options)).recipe
    sinks, newest = recipe.scorer.sinks, recipe.scorer.newest
    ranking = Ranking(tuple(range(len(scores))), scores, recipe.scorer.order(scores, sinks), sinks, newest)
    return recipe, ranking.rank < recipe.allocator.counts(ranking, Budget(ratio))[..., None]


@torch.inference_mode()
def refits(model, context_ids, ratios, strategy="attention_matching"):
    """For each ratio, every layer's refitted entries. test_recipes.py checks the fit itself."""
    lane = Lane(strategy)
    plan = resolve(model, Request(context_ids=context_ids, question_ids=[5], lanes=[lane]))
    context, recipe = finish(SharedContext(model, plan, [lane]).read()), plan.recipes[0]
    fitted = {}
    for ratio in set(ratios):
        keep = Allocation(model.spec, context, recipe, Budget(ratio)).keep()
        fitted[ratio] = [
            finish(context.rewriters[recipe.rewrite].entries(index, keep[index, :, layer.first_visible(context.n) :]))
            for index, layer in enumerate(model.spec.layers)
        ]
    return [fitted[ratio] for ratio in ratios]


@torch.no_grad()
def stepped_run(model, tokens, visible, n, rewrites):
    """As `masked_run` for the tokens after the first n, each of which reads its own values and biases of those."""
    cache, logprobs, bias = hf.DynamicCache(), [], {}
    model(torch.tensor([tokens[:n]]), cache=cache)

    def hide(module, args, kwargs):
        layer_bias = bias[module.layer_idx].repeat_interleave(model.config.num_attention_heads // visible.shape[1], 0)
        mask = kwargs["attention_mask"]
        return args, kwargs | {"attention_mask": layer_bias[None, :, None] + (0 if mask is None else mask)}

    modules = [m for m in model.modules() if type(m).__name__.endswith("Attention")]
    hooks = [m.register_forward_pre_hook(hide, with_kwargs=True) for m in modules]
    for position, layers in zip(range(n, len(tokens)), rewrites, strict=True):
        for index, entries in enumerate(layers):
            replaced = slice(n - entries.values.shape[1], n)
            cache.layers[index].values[0, :, replaced] = entries.values
            bias[index] = torch.where(visible[index, :, position, : position + 1], 0, -torch.inf)
            bias[index][:, replaced] += 0 if entries.bias is None else entries.bias
        output = model(torch.tensor([[tokens[position]]]), cache=cache, output_attentions=True)
        logprobs.append(output.logits[0, 0].log_softmax(-1))
    for hook in hooks:
        hook.remove()
    return torch.stack(logprobs), torch.cat(output.attentions)


@torch.no_grad()
def pruned_logprobs(model, report, lane, **inputs):
    """Of the lane's tokens, for any family: its own eager attention, with the context's dropped entries masked."""
    n = len(report.context_ids)

    def attention(module, query, key, value, attention_mask, **options):
        kept = as_mask([lane.kept[module.layer_idx]], n)[0]
        mask = attention_mask.repeat(1, query.shape[1], 1, 1)
        mask[0, :, n:, :n].masked_fill_(~kept.repeat_interleave(query.shape[1] // len(kept), 0)[:, None], -torch.inf)
        eager = sys.modules[type(module).__module__].eager_attention_forward
        return eager(module, query, key, value, mask, **options)

    hf.AttentionInterface.register("oracle", attention)
    hf.AttentionMaskInterface.register("oracle", eager_mask)
    config = model.config.get_text_config()
    config._attn_implementation = "oracle"
    try:
        logits = model(torch.tensor([fed(report, lane)]), use_cache=False, **inputs).logits[0]
    finally:
        config._attn_implementation = "eager"
    return chosen(logits.float().log_softmax(-1), lane)


def printed_json(script, *arguments, **environment):
    """The last line of a test's script, which runs in a process of its own."""
    tests = Path(__file__).parent
    settings = os.environ | {"PYTHONPATH": f"{tests}{os.pathsep}{tests.parent}"} | environment
    done = subprocess.run(
        [sys.executable, script, *arguments], env=settings, capture_output=True, text=True, check=False
    )
    assert not done.returncode, done.stderr
    return json.loads(done.stdout.splitlines()[-1])
