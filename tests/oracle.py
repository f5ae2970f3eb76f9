"""The slow, obvious way: stock transformers over the whole sequence, with dropped entries masked."""

import random

import torch
import transformers as hf

from kvdemo.engine.batch import stream_run
from kvdemo.engine.prompt import prepare
from kvdemo.engine.run import Run
from kvdemo.engine.watch import Watcher
from kvdemo.events import Step
from kvdemo.request import Request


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


def watched(model, request, **settings):
    """Run as the page does. Returns all events, the report, and each lane's frames."""
    job = prepare(model, Request.from_dict(request))
    events = list(stream_run(Run(model, job, watcher=Watcher(model.geometry, job, **settings))))
    tokens = [token for event in events if isinstance(event, Step) for token in event.tokens]
    frames = [[token.frame for token in tokens if token.lane == lane] for lane in range(len(job.request.lanes))]
    return events, events[-1].report, frames
