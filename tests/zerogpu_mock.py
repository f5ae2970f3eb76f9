"""Run an app through the real ZeroGPU code of `spaces` on a Linux host without a GPU.

    python zerogpu_mock.py [--cold] [--pretend-gpu] -- python app.py

A stand-in scheduler listens on loopback and the command runs with ZeroGPU switched on.
Scheduling, the fork, pickling, worker reuse, cancellation and error wrapping are the
library's own. Only the steps that touch a device are replaced (see `SHIM`).

At import `torch.cuda.is_available()` is true and `model.to("cuda")` works, as on a Space.
In the worker the weights are on the CPU, so send inputs to `model.device`, not "cuda".
With --pretend-gpu they are on the device of pretend_cuda.py instead, by way of the disk: see pretend_zerogpu.py.
A duration is multiplied as on the slowest card that `spaces` lists. It must fit the daily quota, and what the visitor
in the call's `token` has left, who is then charged all of it. Calls with no token are never charged.
GPU queueing, ending a call that overruns and weight transfer time are not simulated.
Written against spaces 0.51.3, whose private modules it patches.
"""

from __future__ import annotations

import argparse
import base64
import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from collections import Counter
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

            import json
            from importlib.resources import files
            from spaces.zero import config

            cards = json.loads(files("spaces.zero").joinpath("configs.json").read_text())
            config.get_config().update(max(cards, key=lambda card: card["duration_factor"]))

            real = torch.version.cuda
            torch.version.cuda = real or "12.8"
            load(module)
            if PRETEND_GPU:
                import pretend_zerogpu

                return pretend_zerogpu.attach(module)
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


DAILY_SECONDS = 120  # of a visitor who is not signed in


def token(visitor: str, seconds: float = 3600, spent: int = 0, quota: int = DAILY_SECONDS) -> str:
    """For the header X-IP-Token. It expires after `seconds`. Of today's `quota`, other Spaces have `spent` some."""
    payload = json.dumps({"ip": visitor, "exp": time.time() + seconds, "spent": spent, "quota": quota}).encode()
    return f"mock.{base64.urlsafe_b64encode(payload).decode().rstrip('=')}.unsigned"


def make_scheduler(*, cold: bool = False) -> ThreadingHTTPServer:
    """Bind a scheduler to a free loopback port. It logs each call to stderr."""
    spent: Counter[str] = Counter()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            route, query = urlsplit(self.path).path, parse_qs(urlsplit(self.path).query)
            if route == "/schedule":
                self.schedule(int(query["durationSeconds"][0]), query.get("token", [None])[0])
            else:
                self.reply(200 if route in ("/startup-report", "/allow", "/release") else 404, {})

        def schedule(self, seconds: int, token: str | None) -> None:
            visitor = json.loads(base64.urlsafe_b64decode(token.split(".")[1] + "==")) if token else None
            quota = visitor["quota"] if visitor else DAILY_SECONDS
            left = quota - spent[visitor["ip"]] - visitor["spent"] if visitor else quota
            if visitor and visitor["exp"] < time.time():
                self.reply(401, {})
            elif seconds > quota:
                self.reply(429, {"left": int(left), "wait": -1}, "illegal-duration")
            elif seconds > left:
                self.reply(429, {"left": int(left), "wait": 3600}, "quota-exceeded")
            else:
                spent[visitor["ip"] if visitor else ""] += seconds
                device = {"nvidiaIndex": 0, "nvidiaUUID": "GPU-mock"}
                self.reply(200, {**device, "idle": not cold, "allowToken": uuid.uuid4().hex})

        def reply(self, status: int, body: dict[str, object], result: str = "approved") -> None:
            data = json.dumps(body).encode()
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(data)))
            self.send_header("X-Approve-Result", result)
            self.end_headers()
            self.wfile.write(data)

        def log_message(self, format: str, *args: object) -> None:
            print("[zerogpu-mock]", format % args, file=sys.stderr, flush=True)

    return ThreadingHTTPServer(("127.0.0.1", 0), Handler)


def run(command: list[str], *, cold: bool = False, pretend_gpu: bool = False) -> int:
    """Run `command` against a fresh scheduler and return its exit status."""
    with make_scheduler(cold=cold) as api, tempfile.TemporaryDirectory() as tmp:
        threading.Thread(target=api.serve_forever, daemon=True).start()
        Path(tmp, "sitecustomize.py").write_text(f"PRETEND_GPU = {pretend_gpu}{SHIM}")
        for name in ("recorder.py", "pretend_cuda.py", "pretend_zerogpu.py"):
            shutil.copy(Path(__file__).with_name(name), tmp)
        Path(tmp, "cgroup").write_text("0::/mock\n")
        env = {
            **os.environ,
            "SPACES_ZERO_GPU": "true",
            "SPACES_ZERO_DEVICE_API_URL": f"http://127.0.0.1:{api.server_port}",
            "ZEROGPU_PROC_SELF_CGROUP_PATH": str(Path(tmp, "cgroup")),
            "ZEROGPU_OFFLOAD_DIR": str(Path(tmp, "tensors")),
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
    parser.add_argument("--pretend-gpu", action="store_true", help="give each worker a pretend CUDA device")
    parser.add_argument("command", nargs="+", help="the command to run, after --")
    args = parser.parse_args()
    return run(args.command, cold=args.cold, pretend_gpu=args.pretend_gpu)


if __name__ == "__main__":
    sys.exit(main())
