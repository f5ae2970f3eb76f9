"""Run an app through the real ZeroGPU code of `spaces` on a Linux host without a GPU.

    python zerogpu_mock.py [--cold] [--quota SECONDS] -- python app.py

A stand-in scheduler listens on loopback and the command runs with ZeroGPU switched on.
Scheduling, the fork, pickling, worker reuse, cancellation and error wrapping are the
library's own. Only the steps that touch a device are replaced (see `SHIM`).

At import `torch.cuda.is_available()` is true and `model.to("cuda")` works, as on a Space.
In the worker the weights are on the CPU, so send inputs to `model.device`, not "cuda".
GPU queueing, the duration limit and weight transfer time are not simulated.
Written against spaces 0.51.3, whose private modules it patches.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import math
import os
import signal
import subprocess
import sys
import tempfile
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

# Becomes the command's `sitecustomize`. It acts when `spaces` imports its torch layer.
SHIM = """
import sys
from importlib.machinery import PathFinder


class Finder:
    def find_spec(self, name, path, target=None):
        if name != "spaces.zero.torch.patching":
            return None
        spec = PathFinder.find_spec(name, path)
        load = spec.loader.exec_module

        def load_and_patch(module):
            import torch

            # The import reads three things that CPU builds of torch lack.
            if not hasattr(torch._C, "_cuda_init"):
                torch._C._cuda_init = lambda: None
                torch.cuda._is_in_bad_fork = bool  # must be picklable and return False
            real = torch.version.cuda
            torch.version.cuda = real or "12.8"
            try:
                load(module)
            finally:
                torch.version.cuda = real

            def move(callback=None):
                for stand_in, weights in list(module.cuda_aliases.items()):
                    stand_in.data = weights

            module.init = lambda nvidia_uuid: None  # the real one opens the device
            module.move = move  # the real one copies the weights to the device
            module.pack = lambda: 0  # the real one offloads them and prunes the Hub cache

        spec.loader.exec_module = load_and_patch
        return spec


sys.meta_path.insert(0, Finder())
"""


def make_scheduler(*, cold: bool = False, quota: float = math.inf) -> ThreadingHTTPServer:
    """Bind a scheduler to a free loopback port. It logs each call to stderr."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            route = urlsplit(self.path).path
            if route == "/schedule" and int(parse_qs(urlsplit(self.path).query)["durationSeconds"][0]) > quota:
                self.reply(429, {"left": int(quota), "wait": 3600})
            elif route == "/schedule":
                device = {"nvidiaIndex": 0, "nvidiaUUID": "GPU-mock"}
                self.reply(200, {**device, "idle": not cold, "allowToken": uuid.uuid4().hex})
            else:
                self.reply(200 if route in ("/startup-report", "/allow", "/release") else 404, {})

        def reply(self, status: int, body: dict[str, object]) -> None:
            data = json.dumps(body).encode()
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            self.wfile.write(data)

        def log_message(self, format: str, *args: object) -> None:
            print("[zerogpu-mock]", format % args, file=sys.stderr, flush=True)

    return ThreadingHTTPServer(("127.0.0.1", 0), Handler)


def run(command: list[str], *, cold: bool = False, quota: float = math.inf) -> int:
    """Run `command` against a fresh scheduler and return its exit status."""
    with make_scheduler(cold=cold, quota=quota) as api, tempfile.TemporaryDirectory() as tmp:
        threading.Thread(target=api.serve_forever, daemon=True).start()
        Path(tmp, "sitecustomize.py").write_text(SHIM)
        Path(tmp, "cgroup").write_text("0::/mock\n")
        env = {
            **os.environ,
            "SPACES_ZERO_GPU": "true",
            "SPACES_ZERO_DEVICE_API_URL": f"http://127.0.0.1:{api.server_port}",
            "ZEROGPU_PROC_SELF_CGROUP_PATH": str(Path(tmp, "cgroup")),
            "PYTHONPATH": os.pathsep.join(filter(None, [tmp, os.environ.get("PYTHONPATH")])),
        }
        # Its own process group, so that forked workers end with the command.
        child = subprocess.Popen(command, env=env, start_new_session=True)
        for signum in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(signum, lambda received, _frame: child.send_signal(received))
        try:
            status = child.wait()
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
            api.shutdown()
        return status if status >= 0 else 128 - status


def main() -> int:
    """Parse the command line and run it."""
    parser = argparse.ArgumentParser(description="Run a command under a mock ZeroGPU scheduler.")
    parser.add_argument("--cold", action="store_true", help="fork a new worker for every call")
    parser.add_argument("--quota", type=float, default=math.inf, help="refuse calls that ask for more seconds")
    parser.add_argument("--no-quota", dest="quota", action="store_const", const=0, help="refuse every call")
    parser.add_argument("command", nargs="+", help="the command to run, after --")
    args = parser.parse_args()
    return run(args.command, cold=args.cold, quota=args.quota)


if __name__ == "__main__":
    sys.exit(main())
