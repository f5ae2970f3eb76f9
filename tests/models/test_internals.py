"""Hidden states, output projections and gradients, as both backends give them to scorers, against stock's own."""

import oracle
import pytest
import torch
from oracle import ids
from tiny import GENERAL, NATIVE

import kvdemo
from kvdemo import Lane, Request, parts
from kvdemo.engine.phrases import REPEAT
from kvdemo.engine.plan import resolve
from kvdemo.engine.shared_context import SharedContext
from kvdemo.models.general import probe
from kvdemo.steps import finish

FAMILIES = ["llama", "qwen3", "gemma3", "gpt2", "opt", "mistral", "gpt_neox", "gpt_oss", "deepseek_v3", "qwen3_moe"]
assert set(FAMILIES) <= {*NATIVE, *GENERAL}
CONTEXT = ids(40)


def watched(stock, tokens):
    """Each attention's input and output, and the gradient of the last layer's squared output after the context."""
    attentions = [module for module in stock.modules() if type(module).__name__.endswith("Attention")]
    inputs, outputs, last = [], [], []

    def note(module, positional, named, output):
        inputs.append(positional[0] if positional else named["hidden_states"])
        outputs.append(output[0])

    hooks = [module.register_forward_hook(note, with_kwargs=True) for module in attentions]
    hooks.append(probe.last_layer(stock, attentions[-1]).register_forward_hook(lambda *given: last.append(given[2])))
    stock.requires_grad_()(torch.tensor([tokens]))
    for hook in hooks:
        hook.remove()
    final = last[0][0] if isinstance(last[0], tuple) else last[0]
    gradients = torch.autograd.grad(final.reshape(len(tokens), -1)[len(CONTEXT) :].square().sum(), outputs)
    return [
        [tensor.detach().reshape(len(tokens), -1) for tensor in tensors] for tensors in (inputs, outputs, gradients)
    ]


def close(ours, theirs):
    return (ours - theirs).norm() <= 2e-3 * theirs.norm()


@pytest.mark.parametrize("family", FAMILIES)
def test_what_a_scorer_is_shown_equals_stock(family, tiny, folder, own_registry):
    seen = []

    class Noting(parts.Scorer):
        needs = ("hidden_states", "output_projection", "gradients", "replay")

        def score(self, layer):
            added = torch.einsum("hgtv,hgvo->to", finish(layer.output()), layer.output_projection)
            seen.append((layer.hidden_states, added))
            return layer.positions

    recipe = parts.Recipe(Noting())
    kvdemo.register(
        type("Mine", (kvdemo.Evicting,), {"name": "mine", "recipe": lambda _: recipe, "__module__": __name__})
    )
    model = tiny(family)
    plan = resolve(model, Request(context_ids=CONTEXT, question_ids=[5], lanes=[Lane("mine")]))
    shared = SharedContext(model, plan, [Lane("mine")])
    finish(shared.read())
    with torch.inference_mode():
        [plain], [backward] = finish(shared.reader.replays()), finish(shared.reader.gradient_replays())
    repeat = model.tokenizer.encode(REPEAT) + plan.prompt.closing + CONTEXT[backward.start :]
    n, theirs = len(CONTEXT), watched(oracle.stock(folder(family)), CONTEXT + repeat)
    for layer, (inputs, outputs, gradients) in enumerate(zip(*theirs, strict=True)):
        hidden, added = seen[layer]
        assert close(hidden, inputs[:n]) and close(plain.hidden_states[layer], inputs[n:])
        assert close(added - added[0], outputs[:n] - outputs[0])  # the bias is left out
        assert close(backward.gradients[layer], gradients[n:]) and close(backward.queries[layer], plain.queries[layer])


def test_gradients_are_the_same_in_plain_torch(tiny, folder, monkeypatch):
    request = {"context_ids": CONTEXT, "lanes": [Lane("kvgrad")], "max_new_tokens": 1}
    usual = kvdemo.run(request, tiny()).lanes[0].kept
    monkeypatch.setenv("KVDEMO_KERNELS", "plain")
    with torch.inference_mode():
        assert kvdemo.run(request, kvdemo.load_model(folder())).lanes[0].kept == usual


def test_a_model_with_recurrent_layers_refuses_gradients(tiny):
    with pytest.raises(kvdemo.RequestError, match=r"KVgrad.*needs the gradients, and .* recurrent"):
        kvdemo.run({"context_ids": CONTEXT, "lanes": [Lane("kvgrad")]}, tiny("lfm2"))
