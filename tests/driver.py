"""Starts the real app and drives its page in Chromium, for the tests, the soak and the page's benchmark."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
import uuid
from pathlib import Path
from urllib.parse import urljoin

from filelock import FileLock
from oracle import ids
from playwright.sync_api import expect, sync_playwright

ROOT = Path(__file__).parent.parent
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-gpu"]
SCREEN = {"width": 1440, "height": 900}
PATIENCE = int(os.environ.get("KVDEMO_TEST_PATIENCE", 120)) * 1000  # milliseconds; only a failure waits this long
expect.set_options(timeout=PATIENCE)


class App:
    def __init__(self, process, port, log):
        self.process, self.port, self._log = process, port, log
        self.url = f"http://127.0.0.1:{port}/"

    @property
    def log(self):
        return Path(self._log.name).read_text()


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextlib.contextmanager
def serve(models, mock=None, command=(sys.executable, "app.py"), cwd=ROOT, **environment):
    """With `mock`, a list of its flags, the app runs under the ZeroGPU mock."""
    port = free_port()
    if mock is not None:
        command = [sys.executable, str(ROOT / "tests" / "zerogpu_mock.py"), *mock, "--", *command]
    environment = {**os.environ, "GRADIO_SERVER_PORT": str(port), "KVDEMO_MODELS": ",".join(models), **environment}
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen(command, cwd=cwd, env=environment, stdout=log, stderr=log)
        try:
            app = App(process, port, log)
            wait_until(lambda: process.poll() is not None or _answers(app.url))
            assert process.poll() is None, app.log
            yield app
        finally:
            process.terminate()
            process.wait(60)


def _answers(url):
    with contextlib.suppress(OSError), urllib.request.urlopen(url + "config", timeout=5):
        return True


def wait_until(condition, seconds=PATIENCE / 1000):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.05)
    return result


def find_chromium(playwright):
    """KVDEMO_CHROMIUM, one on the PATH or Playwright's own. Failing those, install one."""
    names = (
        os.environ.get("KVDEMO_CHROMIUM", "chromium-headless-shell"),
        "chromium",
        "chromium-browser",
        "google-chrome",
    )

    def found():
        return next(filter(None, map(shutil.which, [*names, playwright.chromium.executable_path])), None)

    with FileLock(Path(tempfile.gettempdir()) / "kvdemo-chromium.lock"):  # test workers must not both install
        if not found() and shutil.which("apt-get") and os.geteuid() == 0:
            subprocess.run(
                "apt-get update -q; apt-get install -q -y chromium-headless-shell || apt-get install -q -y chromium",
                shell=True,
                check=False,
            )
        if not found():
            subprocess.run([sys.executable, "-m", "playwright", "install", "chromium"], check=True)
    return found()


@contextlib.contextmanager
def chromium():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=find_chromium(playwright), args=QUIET)
        yield browser
        browser.close()


def new_context(browser, width=SCREEN["width"], height=SCREEN["height"], **settings):
    return browser.new_context(viewport={"width": width, "height": height}, **settings)


class Tabs:
    """Tabs that are used again. One that has compiled the page's scripts loads it in a third of the time."""

    def __init__(self, context):
        self._context, self._free = context, []

    def take(self):
        return self._free.pop() if self._free else self._context.new_page()

    def give_back(self, visitor):
        page = visitor.page
        if page.context is not self._context:
            return page.context.close()
        self._context.set_offline(False)
        home = urljoin(page.url, "/")
        if not (home.startswith("http") and _answers(home)):
            return page.close()
        page.unroute_all()
        page.goto(home + "robots.txt")
        page.evaluate("sessionStorage.clear(); localStorage.clear()")
        visitor.stop_listening()
        self._free.append(page)


class Visitor:
    """One person with the page open."""

    def __init__(self, page, url):
        self.context, self.page = page.context, page
        self.page.set_default_timeout(PATIENCE)
        self.errors, self.requested = [], []
        self._listeners = {
            "pageerror": lambda error: self.errors.append(error.stack or error.message),
            "request": lambda request: self.requested.append(request.url),
        }
        for event, listener in self._listeners.items():
            page.on(event, listener)
        self.page.goto(url)
        self.page.wait_for_selector(".kv-export #lane-0, #kv-page[data-ready]")

    def stop_listening(self):
        for event, listener in self._listeners.items():
            self.page.remove_listener(event, listener)

    def reload(self):
        self.page.reload()
        self.page.wait_for_selector("#kv-page[data-ready]")

    @property
    def tasks_started(self):
        return sum("queue/join" in url for url in self.requested)

    def __getitem__(self, selector):
        return self.page.locator(selector)

    def choose_example(self, title):
        self["#example"].get_by_role("button", name=title).click()

    def tab(self, name):
        self[f"#tab-{name}"].click()

    def unfold(self, name):
        if self[f"#{name}"].get_attribute("open") is None:
            self[f"#{name} > summary"].click()

    def upload(self, name, content, filename):
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        self[f"#{name}"].set_input_files({"name": filename, "mimeType": "application/octet-stream", "buffer": data})

    def load(self, request):
        name = f"file-{uuid.uuid4().hex[:6]}.json"
        self.upload("open-report", request, name)
        expect(self["#status"]).to_contain_text(name)
        expect(self["#context textarea"]).to_have_value(request.get("request", request).get("context", ""))

    def start(self):
        self["#status"].evaluate("element => element.dataset.state = 'pressed'")
        self["#generate"].click()

    def wait_for(self, selector, condition):
        """Until the JavaScript `condition` holds of `element`. Playwright's own waits can be half a second late."""
        holds = f"selector => [...document.querySelectorAll(selector)].some((element) => {condition})"
        self.page.wait_for_function(holds, arg=selector, polling=20)

    def finish(self, status="#status"):
        """Wait for a task's end, and return its state and the status line."""
        self.wait_for(status, "element.matches('[data-state=done], [data-state=error]')")
        return self[status].get_attribute("data-state"), self[status].text_content()

    def generate(self):
        self.start()
        state, text = self.finish()
        assert state == "done", text

    def ask(self, question, expected=""):
        """Send a follow-up question, and return its last state and status."""
        self["#follow-up-expected textarea"].fill(expected)
        self["#follow-up-question textarea"].fill(question)
        self["#ask-status"].evaluate("element => element.dataset.state = 'pressed'")
        self["#follow-up-question textarea"].press("Enter")
        return self.finish("#ask-status")

    def study(self, kind):
        """Run the sweep or Deep-Thinking's study, and return its last state and status."""
        if kind == "sweep" and self["#sweep"].is_hidden():
            self["#show-sweep"].click()
        self[f"#{kind}-status"].evaluate("element => element.dataset.state = 'pressed'")
        self[f"#run-{kind}"].click()
        return self.finish(f"#{kind}-status")

    def wait_for_slider_runs(self):
        """Until the server has no more ratios to answer. Returns each strip's outcomes by percent."""
        # With a real model on one busy core, its thirteen runs take minutes.
        self.page.wait_for_selector("#strips[aria-busy=false] i", state="attached", timeout=5 * PATIENCE)
        return self["#strips .kv-strip:not(.kv-fixed):has(i)"].evaluate_all(
            "strips => strips.map((strip) => Object.fromEntries("
            "[...strip.querySelectorAll('i')].map(({dataset}) => [dataset.percent, dataset.outcome])))"
        )

    def wait_for_answers_at(self, percent):
        expect(self["#ratio input[type=number]"]).to_have_value(str(percent))
        expect(self["#verdict"]).to_have_attribute("data-state", "real")

    def states(self):
        """Each card's: empty, real, preview or stale."""
        return self["#lanes .kv-lane"].evaluate_all("cards => cards.map((card) => card.dataset.state)")

    def _copied(self, menu, button):
        self.unfold(menu)
        expect(self["#code-text"] if menu == "code" else self[f"#{button}"]).to_be_visible()
        self[f"#{menu}-text"].evaluate("box => box.value = ''")
        self[f"#{button}"].click()
        expect(self[f"#{menu}-text"]).not_to_have_value("")
        self.page.keyboard.press("Escape")
        return self[f"#{menu}-text"].input_value()

    def link(self):
        return self._copied("share", "make-link")

    def code(self, lane="all"):
        self.unfold("code")
        self["#code-lane"].select_option(str(lane))
        return self._copied("code", "make-code")

    def sent(self, call):
        """A context that ends once the server has answered a call of that name."""
        return self.page.expect_response(lambda response: f'"name":"{call}"' in (response.request.post_data or ""))

    def enlarge(self, lane):
        self[f"#lane-{lane} .kv-enlarge"].click()

    def figures(self, lane):
        """Those of the enlarged lane, by name."""
        self.enlarge(lane)
        expect(self["#lane-dialog"]).to_be_visible()
        cells = self["#lane-figures > *"].all_text_contents()
        self.page.keyboard.press("Escape")
        return dict(zip(cells[::2], cells[1::2], strict=True))

    def slide(self, percent, release=True):
        events = ["input", "change"] if release else ["input"]
        self["#ratio input[type=range]"].evaluate(
            "(slider, [value, events]) => { slider.value = value;"
            " events.forEach((name) => slider.dispatchEvent(new Event(name, {bubbles: true}))); }",
            [percent, events],
        )

    def wait_for_tokens(self, count):
        self.page.wait_for_selector(f"#lane-0 [data-step='{count - 1}']", state="attached")

    def answers(self):
        return self[".kv-answer"].evaluate_all(
            "answers => answers.map((answer) =>"
            " [...answer.querySelectorAll('[data-step]')].map((token) => token.textContent).join(''))"
        )

    def plotted(self, selector, expression):
        """A JavaScript `expression` of a `plot`, once Plotly has drawn that and caught up with any sketch."""
        drawn = f"{selector}:has(.plot-container):not(:has(.kv-sketch:not([hidden])))"
        return self[drawn].evaluate(f"plot => {expression}")

    def heatmap(self, lane, kind):
        """The cells that Plotly shows. Blank ones are -1."""
        cells = "plot.data[0].z.map((row) => [...row].map((value) => (value >= 0 ? value : -1)))"
        return self.plotted(f"#lane-{lane} .kv-{kind}", cells)

    def download(self, button):
        self.unfold("share")
        with self.page.expect_download() as download:
            self[f"#{button}"].click()
        self.page.keyboard.press("Escape")
        return Path(download.value.path()).read_bytes()

    def export(self, folder):
        """The address of the exported page."""
        (folder / "run.html").write_bytes(self.download("save-html"))
        return (folder / "run.html").as_uri()

    def report(self):
        return json.loads(self.download("save-report"))


class Gate:
    """Controls gate_plugin.py. A request's last lane must be `Gate.LANE`."""

    LANE = {"strategy": "gate", "budget": 2}  # noqa: RUF012

    def __init__(self, folder):
        self._folder = folder
        self.environment = {"GATE_FOLDER": str(folder), "KVDEMO_PLUGINS": str(ROOT / "tests" / "gate_plugin.py")}
        self.set("open")

    def set(self, order):
        """A number holds a run once it has read that many tokens."""
        (self._folder / "next").write_text(str(order))
        (self._folder / "next").replace(self._folder / "order")

    @property
    def scored(self):
        """How many layers the strategy `logged` has scored."""
        return len((self._folder / "scored").read_text())

    @property
    def seen(self):
        return int(wait_until((self._folder / "seen").read_text))


# A request that the gate can hold, and the length of its prompt.
PROMPT = 44
GATED = {
    "context_ids": ids(40),
    "question_ids": ids(4, 1),
    "lanes": [{"strategy": "snapkv", "options": {"window": 4}}, {"strategy": "h2o"}, Gate.LANE],
    "max_new_tokens": 40,
    "ignore_eos": True,
}
