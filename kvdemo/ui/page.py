"""The page's layout. Gradio draws the form; the modules in static/ draw the rest and hold its state."""

import json
from typing import Any

import gradio as gr

from kvdemo.errors import KVDemoError
from kvdemo.limits import MAX_NEW_TOKENS, MAX_RATIO
from kvdemo.request import Request
from kvdemo.ui.catalogue import page_settings
from kvdemo.ui.lab import Lab
from kvdemo.ui.web import forbid_fetching

HEADER = (
    '<header class="kv kv-header"><h1>kvdemo</h1>'
    "<p>See what KV-cache compression does to a language model. Press Generate, then drag the slider.</p></header>"
)
MOUNT = """
import(new URL("kvdemo/page.js", document.baseURI).href).then((page) =>
  page.mount({server, settings: JSON.parse(props.settings),
    submit: (order) => trigger("submit", order), push: () => trigger("select"), read: () => trigger("input")}));
"""


def build(lab: Lab) -> gr.Blocks:
    settings = page_settings(lab.models, lab.host.metered)
    first = Request.from_dict(settings["examples"][0]["request"])

    def call(data: dict[str, Any]) -> str:
        return lab.call(data["name"], data["arguments"])

    def work(event: gr.EventData, request: gr.Request) -> None:
        lab.work(event._data, request.session_hash)

    def leave(request: gr.Request) -> None:
        lab.leave(request.session_hash)

    def run(request: dict[str, Any] | str, caller: gr.Request) -> dict[str, Any]:
        """Run a kvdemo request, given as an object or as JSON text, and return its report."""
        try:
            return lab.run(request, caller.session_hash)
        except KVDemoError as error:
            raise gr.Error(str(error), print_exception=False) from None

    with gr.Blocks(title="kvdemo", fill_width=True, analytics_enabled=False) as demo:
        gr.HTML(HEADER, js_on_load=None, apply_default_css=False)
        form: dict[str, Any] = {}
        with gr.Row(elem_id="top-row"):
            choices = [(name.rstrip("/").rpartition("/")[2], name) for name in lab.models]
            form["model"] = gr.Dropdown(choices, value=lab.models[0], label="Model", elem_id="model", filterable=False)
            titles = [example["title"] for example in settings["examples"]]
            form["example"] = gr.Dropdown(titles, value=titles[0], label="Example", elem_id="example", filterable=False)
        with gr.Row(elem_id="prompt-row"):
            form["context"] = gr.Textbox(
                first.context,
                label="Context, which gets pruned",
                lines=4,
                max_lines=4,
                scale=3,
                elem_id="context",
                autoscroll=False,
            )
            form["question"] = gr.Textbox(
                first.question, label="Question", lines=4, max_lines=4, scale=1, elem_id="question", autoscroll=False
            )
            form["answer_prefix"] = gr.Textbox(
                first.answer_prefix, label="The answer starts with", lines=4, max_lines=4, scale=1, elem_id="prefix"
            )
        _slot("inputs")
        with gr.Row(elem_id="run-row"):
            form["ratio"] = gr.Slider(
                0,
                round(100 * MAX_RATIO),
                round(100 * (first.lanes[-1].ratio or 0)),
                step=1,
                label="Removed from the cache, %",
                buttons=[],
                scale=6,
                elem_id="ratio",
            )
            generate = gr.Button("Generate", variant="primary", min_width=120, elem_id="generate")
            stop = gr.Button("Stop", min_width=90, elem_id="stop")
        board = _slot("board", js_on_load=MOUNT, server_functions=[call], settings=json.dumps(settings))
        with gr.Accordion("Length and sampling", open=False, elem_id="sampling"):
            form |= _sampling(first)
        _slot("more")

        components, names = list(form.values()), json.dumps(list(form))
        note = f"(...values) => {{ window.kvdemo?.note({names}, values); }}"
        in_browser: dict[str, Any] = {"api_visibility": "private", "show_progress": "hidden"}
        gr.on([board.input, *(component.change for component in components)], None, components, js=note, **in_browser)
        board.select(None, None, components, js=f"() => window.kvdemo.values({names})", **in_browser)
        form["example"].input(None, form["example"], js="(title) => { window.kvdemo?.example(title); }", **in_browser)
        start = f"async (...values) => {{ (await {_READY}).generate({names}, values); }}"
        generate.click(None, components, js=start, **in_browser)
        stop.click(None, js="() => { window.kvdemo?.stop(); }", **in_browser)
        # Through Gradio's queue, which carries the visitor's ZeroGPU token. The lab's own line sets the limits.
        board.submit(work, trigger_mode="multiple", concurrency_limit=None, **in_browser)
        gr.api(run, api_name="run", concurrency_limit=None)
        demo.unload(leave)
    forbid_fetching(demo)
    demo.queue(max_size=256)
    # Gradio polls its queue every millisecond, and each poll takes the interpreter from the model.
    demo._queue.sleep_when_free, demo._queue.progress_update_sleep_when_free = 0.05, 0.5
    return demo


# Generate can be pressed before the modules have loaded.
_READY = "new Promise(function wait(done) { window.kvdemo ? done(window.kvdemo) : setTimeout(wait, 50, done); })"


def _slot(name: str, js_on_load: str | None = None, **more: Any) -> gr.HTML:
    template = f'<div class="kv" id="kv-{name}"></div>'
    return gr.HTML("", html_template=template, js_on_load=js_on_load, apply_default_css=False, **more)


def _sampling(first: Request) -> dict[str, Any]:
    with gr.Row():
        numbers = {
            "max_new_tokens": gr.Number(
                first.max_new_tokens, label="New tokens", info=f"Up to {MAX_NEW_TOKENS:,}", elem_id="new-tokens"
            ),
            "temperature": gr.Number(first.temperature, label="Temperature", info="0 is greedy", step=0.1),
            "top_p": gr.Number(first.top_p, label="Top-p", info="1 keeps every token", step=0.05),
            "seed": gr.Number(first.seed, label="Seed", info="Lanes share their draws"),
        }
    with gr.Row():
        switches = {
            "question_visible": gr.Checkbox(first.question_visible, label="Prune the question with the context"),
            "ignore_eos": gr.Checkbox(first.ignore_eos, label="Go on past the end of the answer"),
            "drift": gr.Checkbox(first.drift, label="Measure drift"),
        }
    return numbers | switches
