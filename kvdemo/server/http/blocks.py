"""The Gradio app: one HTML component that the modules in kvdemo/web fill, its queue, and the public route."""

import json
import threading
from typing import Any

import gradio as gr

from kvdemo.errors import KVDemoError
from kvdemo.server.http.hangups import call_of, hang_up_of
from kvdemo.server.http.request_filter import forbid_fetching
from kvdemo.server.http.routes import page_folder
from kvdemo.server.page.calls import Calls
from kvdemo.server.page.page_settings import page_settings
from kvdemo.server.service import Service
from kvdemo.templates import macros

FRAME = macros("server/http/frame.html.jinja")
# In the Hub's frame, Gradio would stretch the frame to the content, and so `100vh` too. This attribute has it fit the
# frame to the visitor's window. The frame cannot scroll, so styles/page.css then has the page scroll inside it.
ON_LOAD = """
if (parent !== window) document.documentElement.dataset.gradioCover = "";
import(new URL(`${props.folder}/main.js`, document.baseURI).href).then((main) =>
  main.mount(element.querySelector("#kv-page"), JSON.parse(props.settings), {
    call: (data) => server.call(data), submit: (order) => trigger("submit", {order})}));
"""


def build(service: Service) -> gr.Blocks:
    calls = Calls(service)

    def call(data: dict[str, Any], request: gr.Request) -> str:
        return calls.answer(data["name"], data["arguments"], call_of(request).hung_up.done)

    def work(event: gr.EventData, request: gr.Request) -> None:
        if service.host.metered:  # ZeroGPU finds the visitor's token in this event
            service.work(event.order, request.session_hash)
        else:  # Gradio reloads a page whose connection drops during an event, and the results would go with it
            threading.Thread(target=service.work, args=(event.order, request.session_hash), daemon=True).start()

    def leave(request: gr.Request) -> None:
        service.leave(request.session_hash)

    def run(request: dict[str, Any] | str, caller: gr.Request) -> dict[str, Any]:
        """Run a kvdemo request, given as an object or as JSON text, and return its report."""
        try:
            return service.run(request, caller.session_hash, hang_up_of(caller))
        except KVDemoError as error:
            raise gr.Error(str(error), print_exception=False) from None

    with gr.Blocks(title="kvdemo", fill_width=True, analytics_enabled=False) as demo:
        page = gr.HTML(
            "",
            html_template=str(FRAME.body()),
            js_on_load=ON_LOAD,
            apply_default_css=False,
            elem_id="kv-frame",
            server_functions=[call],
            folder=page_folder(),
            settings=json.dumps(page_settings(service)),
        )
        # Through Gradio's queue, which carries the visitor's ZeroGPU token. The host's own queue sets the limits.
        page.submit(
            work, trigger_mode="multiple", concurrency_limit=None, api_visibility="private", show_progress="hidden"
        )
        gr.api(run, api_name="run", concurrency_limit=None)
        demo.unload(leave)
    forbid_fetching(demo)
    demo.queue(max_size=256)
    slow_queue_polling(demo)
    return demo


def slow_queue_polling(demo: gr.Blocks) -> None:
    """Gradio polls its queue every millisecond, and each poll takes the interpreter from the model."""
    demo._queue.sleep_when_free, demo._queue.progress_update_sleep_when_free = 0.025, 0.5
