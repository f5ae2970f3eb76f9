"""Python that compresses a context as one lane does, and answers from it with transformers' own `generate`."""

import contextlib
import json
import shlex
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from kvdemo.errors import KVDemoError
from kvdemo.models.hub import read_config
from kvdemo.models.load import MAPPED, is_vision_family, placement, precision_of
from kvdemo.schema.lane import Lane
from kvdemo.schema.plugins import is_plugin
from kvdemo.schema.request import DTYPES, INT8, Request
from kvdemo.server.page.snippet import WIDTH, literal
from kvdemo.validation import plain

Loader = Literal["text", "vision", "kvdemo"]  # the last for a family or a precision that transformers has no code for
CLASSES = {
    "text": ("AutoModelForCausalLM", "AutoTokenizer"),
    "vision": ("AutoModelForImageTextToText", "AutoProcessor"),
}


@dataclass(frozen=True)
class Setup:
    """How the page's model is loaded."""

    loader: Loader
    dtype: str
    on_gpu: bool

    @classmethod
    def of(cls, request: Request, models: Sequence[str], timing: dict[str, Any] | None) -> "Setup":
        """As in the run with this `timing`, or else as on this server. Only a listed model's config is read."""
        loader: Loader = "vision" if request.image else "text"
        if request.model in models:
            with contextlib.suppress(KVDemoError):
                family = read_config(request.model).get("model_type")
                loader = "kvdemo" if family in MAPPED else "vision" if is_vision_family(family) else "text"
        if timing and timing.get("dtype") in DTYPES:
            dtype, device = timing["dtype"], timing.get("device")
        else:
            dtype, device = request.dtype or precision_of(), placement()[0].type
        return cls("kvdemo" if dtype == INT8 else loader, dtype, device == "cuda")


def differences(request: Request, lane: Lane, setup: Setup) -> list[str]:
    """Why the code may not write what the lane wrote, or may not run as it stands."""
    notes = []
    if request.question_visible:
        notes.append(
            "The page compressed the question with the context. compress never sees a question, "
            "so this cache is another one, and its answer may differ."
        )
    if lane.movable and request.ratio_changes:
        notes.append(
            "The ratio moved during the page's run. A compressed cache has one ratio, "
            "so this keeps the one that the run began with, and its answer may differ."
        )
    if request.forced_ids:
        notes.append("The page forced the answer's tokens. Here the model chooses its own.")
    if request.temperature > 0 and setup.loader != "kvdemo":
        notes.append("generate samples with other random numbers than the page. cache.ask draws the page's own.")
    if not (request.question.strip("\n") or request.question_ids or request.answer_prefix):
        notes.append("There is no question. A model without a chat template needs one: give it the text's last words.")
    if lane.settings and is_plugin(type(lane.settings)):
        notes.append("This strategy comes from a plug-in, which KVDEMO_PLUGINS must name.")
    if setup.loader == "kvdemo":
        lacking = "kvdemo's int8 weights" if setup.dtype == INT8 else "this model"
        notes.append(f"transformers has no code for {lacking}, so cache.ask answers in place of generate.")
    return notes


def lane_snippet(request: Request, lane: Lane, setup: Setup) -> str:
    notes = [line for note in differences(request, lane, setup) for line in textwrap.wrap(note, WIDTH)]
    if setup.loader == "kvdemo":
        imports, loading = ["import kvdemo"], [f"model = kvdemo.load_model(name, dtype={setup.dtype!r})"]
        answering = [_ask(request)]
    else:
        imports, loading = _imports(setup), _loading(setup)
        answering = _generate(request) + ([_ask(request)] if request.temperature > 0 else [])
    paragraphs = [[f"# {line}" for line in notes], imports, _inputs(request), [*loading, _compress(request, lane)]]
    return "\n".join("\n".join(lines) + "\n" for lines in [*paragraphs, answering] if lines)


def lane_commands(request: Request, lane: Lane, setup: Setup) -> str:
    """Those that compress and serve. They name files, in place of the page's text and picture."""
    words = ["kvdemo", "compress", "--model", request.model]
    words += ["--context-file", "document.txt"] * bool(request.context.strip() or not request.image)
    amount = {"ratio": lane.ratio, "size": lane.size} if lane.follows_ratio else {}
    named = lane.options | {
        "budget": lane.budget if amount else None,
        "profile": lane.options.get("profile") and "budgets.json",
    }
    options = ",".join(
        f"{name}={json.dumps(value).strip(chr(34))}" for name, value in named.items() if value is not None
    )
    flags = amount | {"system": request.system, "image": request.image and "picture.png", "seed": request.seed or None}
    words += ["--strategy", lane.strategy + f":{options}" * bool(options)]
    words += [f"--{name}={value}" for name, value in flags.items() if value is not None]
    precision = ["--dtype", setup.dtype]
    serve = ["kvdemo", "chat", "document.safetensors", *precision, "--port", "8080"]
    return f"{shlex.join([*words, *precision, '--out', 'document.safetensors'])}\n{shlex.join(serve)}"


def _imports(setup: Setup) -> list[str]:
    classes = ", ".join([*CLASSES[setup.loader], "GenerationConfig"])
    return ["import kvdemo", "import torch", f"from transformers import {classes}"]


def _inputs(request: Request) -> list[str]:
    values = {
        "name": request.model,
        "system": request.system,
        "context": request.context if request.context_ids is None else request.context_ids,
        "image": request.image,
        "question": request.question if request.question_ids is None else request.question_ids,
    }
    return [f"{name} = {literal(value, indent='')}" for name, value in values.items() if value is not None]


def _loading(setup: Setup) -> list[str]:
    model_class, tokenizer_class = CLASSES[setup.loader]
    moved = ".to('cuda' if torch.cuda.is_available() else 'cpu')" if setup.on_gpu else ""
    return [
        f"hf_model = {model_class}.from_pretrained(name, dtype=torch.{setup.dtype}){moved}",
        f"tokenizer = {tokenizer_class}.from_pretrained(name)",
        "model = kvdemo.load_model(hf_model, tokenizer=tokenizer)",
    ]


def _compress(request: Request, lane: Lane) -> str:
    amount = {"ratio": lane.ratio, "budget": lane.budget, "size": lane.size} if lane.follows_ratio else {}
    arguments = ["model", "context", repr(lane.strategy), *_keywords(amount | plain(lane.options))]
    arguments += [f"{name}={name}" for name in ("system", "image") if getattr(request, name) is not None]
    return f"cache = kvdemo.compress({', '.join([*arguments, *_keywords({'seed': request.seed or None})])})"


def _generate(request: Request) -> list[str]:
    question = [
        "hf_model",
        "question",
        *_keywords({"answer_prefix": request.answer_prefix or None} | _thinking(request)),
    ]
    settings: dict[str, Any] = {"max_new_tokens": request.steps}
    if request.temperature > 0:
        settings |= {"do_sample": True, "temperature": request.temperature, "top_p": request.top_p, "top_k": 0}
    ending = "" if request.ignore_eos else "eos_token_id=list(model.eos) or None"
    return [
        "# The page uses none of the publisher's own settings, which may sample or penalise repeats.",
        f"hf_model.generation_config = GenerationConfig({ending})",
        *([f"torch.manual_seed({request.seed})"] if request.temperature > 0 else []),
        f"with cache.for_generate({', '.join(question)}) as inputs:",
        f"    output = hf_model.generate({', '.join(['**inputs', *_keywords(settings)])})",
        "new_tokens = output[0, inputs['input_ids'].shape[1] :]",
        "print(tokenizer.decode(new_tokens, skip_special_tokens=True))",
    ]


def _ask(request: Request) -> str:
    names = ("answer_prefix", "ignore_eos", "temperature", "seed")
    settings = {"max_new_tokens": request.steps} | {name: getattr(request, name) or None for name in names}
    settings |= ({"top_p": request.top_p} if request.top_p < 1 else {}) | _thinking(request)
    return f"answer = cache.ask({', '.join(['question', *_keywords(settings)])})\nprint(answer.text)"


def _thinking(request: Request) -> dict[str, Any]:
    return {"chat_template_kwargs": {"enable_thinking": True}} if request.thinking else {}


def _keywords(values: dict[str, Any]) -> list[str]:
    return [f"{name}={value!r}" for name, value in values.items() if value is not None]
