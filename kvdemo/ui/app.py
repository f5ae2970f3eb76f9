"""Builds the page for this machine and serves it."""

import spaces  # before anything that touches CUDA

# isort: split
import contextlib
import gc
import threading

import gradio as gr
import torch

from kvdemo.errors import KVDemoError
from kvdemo.models.catalogue import listed_models
from kvdemo.studies import eval_pages
from kvdemo.ui import page, web
from kvdemo.ui.lab import Lab
from kvdemo.ui.local import LocalHost
from kvdemo.ui.zero import ZeroHost

SESSIONS = 32  # Gradio copies the layout for each, and keeps 10,000 for good; the page stores nothing in them
THREADS = 256  # each task, running or waiting, holds one, and its page's pull another


def open_lab() -> Lab:
    models = listed_models(torch.cuda.is_available())
    return Lab(ZeroHost(models) if spaces.config.Config.zero_gpu else LocalHost(), models)


def launch(lab: Lab, host: str | None = None, port: int | None = None) -> gr.Blocks:
    """Start the server and return. Without a host it listens on GRADIO_SERVER_NAME, or else on loopback."""
    demo = page.build(lab)
    demo.launch(
        server_name=host,
        server_port=port,
        prevent_thread_lock=True,
        theme=gr.themes.Default(primary_hue="blue", spacing_size="sm", font=["system-ui", "sans-serif"]),
        css=eval_pages.STYLE,
        head='<link rel="stylesheet" href="kvdemo/page.css">',
        app_kwargs=web.app_settings(),
        footer_links=["api", "settings"],
        max_threads=THREADS,
        state_session_capacity=SESSIONS,
        ssr_mode=False,
        run_history=False,
    )
    return demo


def serve(host: str | None = None, port: int | None = None) -> None:
    lab = open_lab()
    demo = launch(lab, host, port)
    gc.freeze()  # collections then skip the libraries' million objects

    def preload() -> None:
        with contextlib.suppress(KVDemoError):  # the first visitor is told
            lab.host.model(lab.models[0])

    threading.Thread(target=preload, daemon=True).start()
    demo.block_thread()
