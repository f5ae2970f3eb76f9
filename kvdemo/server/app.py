"""Builds the page for this machine and serves it."""

import spaces  # before anything that touches CUDA

# isort: split
import gc

import gradio as gr
import torch
from starlette.middleware import Middleware

from kvdemo.eval.output import results_style
from kvdemo.models.catalogue import listed_models
from kvdemo.server.hosts.local import LocalHost
from kvdemo.server.hosts.zerogpu import ZeroGPUHost
from kvdemo.server.http import blocks, routes
from kvdemo.server.http.hangups import HangUps
from kvdemo.server.http.request_filter import Guard
from kvdemo.server.service import Service
from kvdemo.viz.html_export import STYLE_SHEETS

SESSIONS = 32  # Gradio copies the layout for each, and keeps 10,000 for good; the page stores nothing in them
THREADS = 256  # each page's pull holds one, as does each call to the public route or to ZeroGPU


def serve(host: str | None = None, port: int | None = None) -> None:
    """Without a host it listens on GRADIO_SERVER_NAME, or else on loopback."""
    zero_gpu = spaces.config.Config.zero_gpu
    models = listed_models(torch.cuda.is_available(), zero_gpu)
    service = Service(ZeroGPUHost(models) if zero_gpu else LocalHost(), models)
    demo = blocks.build(service)
    demo.launch(
        server_name=host,
        server_port=port,
        prevent_thread_lock=True,
        theme=gr.themes.Default(primary_hue="blue", spacing_size="sm", font=["system-ui", "sans-serif"]),
        css=results_style.STYLE,
        head=str(blocks.FRAME.head(routes.page_folder(), STYLE_SHEETS)),
        app_kwargs={"routes": [routes.mount()], "middleware": [Middleware(Guard), Middleware(HangUps)]},
        footer_links=["api", "settings"],
        max_threads=THREADS,
        state_session_capacity=SESSIONS,
        ssr_mode=False,
        run_history=False,
    )
    gc.freeze()  # collections then skip the libraries' million objects
    service.warm_up()
    demo.block_thread()
