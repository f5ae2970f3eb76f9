"""An imitation of the Hub's page for a Space: a header over a sandboxed frame, which the real iframe-resizer sizes."""

import contextlib
import shutil
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from driver import PATIENCE, ROOT, Visitor, new_context
from filelock import FileLock
from zerogpu_mock import token

RESIZER = "iframe-resizer@4.3.1"  # the Hub's version
DESKTOP, PHONE = {"width": 1440, "height": 900}, {"width": 390, "height": 844, "has_touch": True}
HEADER = 50  # pixels
SANDBOX = "allow-downloads allow-forms allow-modals allow-popups allow-same-origin allow-scripts"
PAGE = """<!doctype html><meta name="viewport" content="width=device-width, initial-scale=1">
<body style="margin: 0; min-height: 100vh; display: flex; flex-direction: column">
<header style="height: {header}px; background: #eee; font: 16px/{header}px sans-serif">&emsp;Spaces: kvdemo</header>
<iframe src="{url}" sandbox="{sandbox}" allow="clipboard-write" scrolling="no" style="flex-grow: 1; border: 0"></iframe>
<script>{resizer}</script><script>iFrameResize({{checkOrigin: false}}, "iframe")</script>"""


def resizer_script():
    """npm fetches it on first need. None if there is no npm."""
    folder = ROOT / "build" / RESIZER
    folder.mkdir(parents=True, exist_ok=True)
    script = folder / "node_modules" / "iframe-resizer" / "js" / "iframeResizer.min.js"
    with FileLock(folder / "lock"):
        if not script.exists() and (npm := shutil.which("npm")):
            flags = ["--no-save", "--no-audit", "--no-fund", "--ignore-scripts", "--silent"]
            subprocess.run([npm, "install", "--prefix", folder, *flags, RESIZER], check=True)
    return script.read_text() if script.exists() else None


@contextlib.contextmanager
def _served(page):
    """On a port of its own, so that the frame is another origin's, as on the Hub."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Type", "text/html; charset=utf-8")
            self.end_headers()
            self.wfile.write(page.encode())

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/"
        finally:
            server.shutdown()


class _Inside:
    """Looks for elements in the frame, and leaves the keyboard, the mouse and the rest to its window."""

    def __init__(self, frame):
        self._frame = frame

    def __getattr__(self, name):
        return getattr(self._frame if hasattr(self._frame, name) else self._frame.page, name)


class FramedVisitor(Visitor):
    """One person on the Hub's page, with a day's quota of their own."""

    def __init__(self, browser, url, name, screen):
        self.context, self.screen = new_context(browser, **screen), screen
        self.window, self.errors, self.requested = self.context.new_page(), [], []
        self.window.set_default_timeout(PATIENCE)
        self.window.on("pageerror", lambda error: self.errors.append(error.stack or error.message))
        self.window.on("request", lambda request: self.requested.append(request.url))

        def with_token(route):
            route.continue_(headers=route.request.headers | {"x-ip-token": token(name)})

        self.window.route("**/queue/join*", with_token)
        with _served(PAGE.format(header=HEADER, url=url, sandbox=SANDBOX, resizer=resizer_script())) as hub:
            self.window.goto(hub)
        self.page = _Inside(self.window.wait_for_selector("iframe").content_frame())
        self.page.wait_for_selector("#kv-page[data-ready]")
        self.page.wait_for_function("'parentIFrame' in window")
        self.window.wait_for_function("document.querySelector('iframe').style.height")  # the resizer has set it

    def fills_window(self):
        """Whether the frame ends where the window does, so that the Hub's page has nothing to scroll."""
        frame = self.window.locator("iframe").bounding_box()
        return (frame["y"], frame["y"] + frame["height"]) == (HEADER, self.window.viewport_size["height"])

    def sees(self, selector):
        """Whether all of that element is inside the window, with nothing over its middle."""
        element, window = self[selector].first, self.window.viewport_size
        if not (box := element.bounding_box()):
            return False
        inside = all(-1 <= box[at] <= window[size] - box[size] + 1 for at, size in (("x", "width"), ("y", "height")))
        return inside and element.evaluate(
            "(element) => { const {x, y, width, height} = element.getBoundingClientRect();"
            " return element.contains(document.elementFromPoint(x + width / 2, y + height / 2)); }"
        )

    def wheel(self, pixels):
        """Over the page's margin, where no box of its own scrolls."""
        self.window.mouse.move(self.window.viewport_size["width"] - 3, self.window.viewport_size["height"] / 2)
        self.window.mouse.wheel(0, pixels)
