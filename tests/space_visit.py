"""What a visitor with 120 s of GPU quota does on the rehearsal's Space, inside a frame like the Hub's."""

import base64
import re
from contextlib import closing

from caller import Caller
from driver import ROOT, wait_until
from hub_frame import DESKTOP, PHONE, FramedVisitor
from playwright.sync_api import expect
from zerogpu_mock import DAILY_SECONDS, token

from kvdemo.models.catalogue import SPACE_MODELS, VISION_MODEL

PAGE_SECONDS = 120  # the longest wait for anything but the pretend GPU
SCREENS = {"desktop": DESKTOP, "phone": PHONE}
TEXT = (
    "Maria Lopez signed the lease on 3 March. The flat is on the fourth floor, above a bakery. The monthly rent is 950 "
    "euros. The deposit is 1900 euros. Pets are allowed if the landlord agrees. The bins go out on Friday."
)


class Visit:
    def __init__(self, browser, app, screen, out):
        self.app, self.screen, self._out, self._shots = app, screen, out, 0
        self._earlier = len(app.log)
        self.visitor = FramedVisitor(browser, app.url, screen, SCREENS[screen])

    def close(self):
        self.shoot("end")
        self.visitor.context.close()
        assert self.visitor.errors == []
        assert [url for url in self.visitor.requested if url.startswith("http") and "//127.0.0.1:" not in url] == []

    @property
    def charged(self):
        """The seconds of each call that the scheduler has admitted since the page opened."""
        return list(map(int, re.findall(r"durationSeconds=(\d+).* 200 ", self.app.log[self._earlier :])))

    def shoot(self, name):
        self._shots += 1
        self.visitor.window.screenshot(path=self._out / f"{self.screen}-{self._shots}-{name}.png")
        print(f"{self.screen}: {name}. The quota has paid {sum(self.charged)} s.", flush=True)

    def sees(self, *selectors):
        wait_until(lambda: self.visitor.fills_window() and all(map(self.visitor.sees, selectors)), PAGE_SECONDS)

    def finds_the_form(self):
        """On a phone the question's box follows the answers, so it must come into view as the visitor scrolls."""
        if self.screen == "phone":
            wait_until(lambda: self.visitor.sees("#question") or self.visitor.wheel(150), PAGE_SECONDS)
        self.sees("#question", "#generate")

    def look_around(self):
        """The recorded example, which costs nothing."""
        visitor = self.visitor
        expect(visitor["#verdict"]).to_have_attribute("data-state", "real")
        self.sees("#verdict", "#ratio", "#generate", *["#question"] * (self.screen == "desktop"))
        self.shoot("opened")
        before = visitor.answers()
        track = visitor["#ratio input[type=range]"].bounding_box()
        visitor.page.mouse.move(track["x"] + 0.8 * track["width"], middle := track["y"] + track["height"] / 2)
        visitor.page.mouse.down()
        visitor.page.mouse.move(track["x"] + track["width"], middle, steps=8)
        visitor.page.mouse.up()
        wait_until(lambda: visitor.answers() != before and set(visitor.states()) == {"real"}, PAGE_SECONDS)
        self.shoot("dragged")

        for tab, last in (("methods", "article"), ("evidence", "p")):
            visitor.tab(tab)
            expect(visitor[f"#{tab} .plot-container"].first).to_be_visible()
            self.sees(f"#tab-{tab}")
            self.shoot(tab)
            visitor[f"#{tab} {last}:visible"].last.scroll_into_view_if_needed()
        visitor.tab("compare")
        self.finds_the_form()
        self.shoot("form")

        visitor.wheel(400 * (self.screen == "desktop"))
        wait_until(lambda: not visitor.sees("#tab-compare"), PAGE_SECONDS)
        self.sees("#ratio")  # it sticks
        visitor.enlarge(1)
        self.sees("#lane-dialog")
        self.shoot("enlarged")
        visitor.page.keyboard.press("Escape")
        assert (visitor.tasks_started, self.charged) == (0, [])

    def ask(self, suggested):
        """The desktop's visitor keeps the lanes of the first example, and the phone's takes those of the second."""
        visitor = self.visitor
        visitor["#example button"].nth(int(self.screen == "phone")).click()
        visitor["#context textarea"].fill(TEXT)
        visitor["#question textarea"].fill("What is the monthly rent?")
        visitor.unfold("more")
        visitor["#new-tokens"].fill("12")
        visitor["#more > summary"].click()
        visitor.slide(50)
        visitor.generate()
        assert "950" in str(visitor.answers()), visitor.answers()
        if suggested:
            expect(visitor["#answer-key"]).to_have_value(re.compile("950"), timeout=PAGE_SECONDS * 1000)
        self.sees("#verdict")
        self.shoot("own-text")
        timing = visitor.report()["timing"]
        assert timing["device"].startswith("cuda") and "triton" in timing["kernel"], timing
        assert (timing["dtype"], timing["mode"]) == ("bfloat16", "cuda graph"), timing

        state, text = visitor.ask("Who signed the lease?")
        assert state == "done", text
        assert "Maria" in str(visitor.answers()) and len(self.charged) == 2, visitor.answers()
        self.shoot("follow-up")

    def spend_the_quota(self):
        """The mock charges a call in full, even one that is stopped at once."""
        visitor = self.visitor
        while visitor["#status"].get_attribute("data-state") != "error":
            calls = len(self.charged)
            visitor.start()
            wait_until(lambda n=calls: len(self.charged) > n or visitor["#status[data-state=error]"].count())
            if len(self.charged) > calls:
                visitor["#stop"].click()
            visitor.finish()
        expect(visitor["#status"]).to_contain_text(re.compile("quota is spent.*Sign in"), timeout=PAGE_SECONDS * 1000)
        assert DAILY_SECONDS / 2 < sum(self.charged) <= DAILY_SECONDS
        self.sees("#status")
        self.shoot("quota-spent")
        visitor["#example button"].first.click()
        expect(visitor["#verdict"]).to_have_attribute("data-state", "real")


def ask_every_model(app):
    picture = base64.b64encode((ROOT / "kvdemo/data/examples/house.png").read_bytes()).decode()
    for model in SPACE_MODELS:
        request = {"model": model, "context": TEXT, "question": "Who signed it?", "max_new_tokens": 3}
        request |= {"lanes": [{"strategy": "full"}, {"strategy": "q4_0"}]}
        request |= {"image": f"data:image/png;base64,{picture}"} if model == VISION_MODEL else {}
        with closing(Caller(app.url)) as caller:
            caller.new_token = lambda name=model: token(name)
            assert caller.start(request).finish(), caller.of("error")
            print(f"{model}: {caller.report['lanes'][0]['text']!r}", flush=True)


def visit(browser, app, out, asking=tuple(SCREENS), suggested=True):
    """Each screen is another visitor's. Those that are `asking` use the GPU, and may be `suggested` an answer."""
    for screen in SCREENS:
        with closing(Visit(browser, app, screen, out)) as one:
            one.look_around()
            if screen in asking:
                one.ask(suggested)
                one.spend_the_quota()
    calls = re.findall(r"/schedule\S*", app.log)
    assert all("token=" in call for call in calls), "a call had no visitor, so it drew on the Space's own allowance"
