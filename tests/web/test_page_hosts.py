"""What the page does with its host's precisions, quota and files."""

import itertools
import shutil

import driver
from playwright.sync_api import expect
from zerogpu_mock import token

from kvdemo.server.http import routes


def test_a_lower_precision_is_chosen_recorded_and_told_apart_from_compression(ran, visit, tmp_path):
    expect(ran["#verdict"]).not_to_contain_text("precision")
    ran.unfold("more")
    ran["#dtype"].select_option("int8")
    assert set(ran.states()) == {"stale"}
    ran.generate()
    report = ran.report()
    assert report["request"]["dtype"] == report["timing"]["dtype"] == "int8"
    note = f"That precision itself drifts {report['timing']['precision_drift']:.2g} from float32"
    expect(ran["#verdict"]).to_contain_text(note)
    assert "int8" in ran.code()
    expect(visit(ran.export(tmp_path))["#verdict"]).to_contain_text(note)

    ran.reload()
    ran.unfold("more")
    expect(ran["#dtype"]).to_have_value("int8")
    ran["#dtype"].select_option("")
    ran.generate()
    expect(ran["#verdict"]).not_to_contain_text("precision")


def test_on_zerogpu_one_call_fills_the_slider_and_the_example_costs_none(space, visit, page_request):
    visitor = visit(space.url)
    assert "none" not in visitor.wait_for_slider_runs()[0].values()
    expect(visitor["#verdict"]).to_contain_text("keep the answer")
    assert visitor.tasks_started == 0
    calls = space.log.count("/schedule")
    visitor.load(page_request)
    visitor.generate()
    visitor.wait_for_slider_runs()
    visitor.slide(80)
    assert visitor.states() == ["real"] * 4 and visitor.report()["lanes"][1]["ratio"] == 0.8
    visitor.slide(82)
    expect(visitor["#verdict"]).to_contain_text("uses GPU quota")
    visitor.page.wait_for_timeout(600)
    assert (visitor.tasks_started, space.log.count("/schedule")) == (1, calls + 1)
    visitor.generate()
    assert visitor.report()["lanes"][1]["ratio"] == 0.82 and space.log.count("/schedule") == calls + 2


def test_on_a_space_a_link_leads_to_the_hubs_frame(space, visit):
    assert visit(space.url).link().startswith("https://huggingface.co/spaces/someone/kvdemo#r=")


def test_an_order_whose_token_expired_in_the_queue_is_sent_again(space, visit, page_request):
    visitor, lives = visit(space.url), itertools.chain([-1], itertools.repeat(3600))

    def with_token(route):
        route.continue_(headers=route.request.headers | {"x-ip-token": token("a visitor", next(lives))})

    visitor.load(page_request)
    visitor.page.route("**/queue/join*", with_token)
    before = visitor.tasks_started
    visitor.generate()
    assert visitor.tasks_started == before + 2 and set(visitor.states()) == {"real"}


def test_a_reload_takes_the_modules_from_the_browsers_cache(page_app, browser):
    with driver.new_context(browser) as context:
        visitor = driver.Visitor(context.new_page(), page_app.url)
        sent = """() => performance.getEntriesByType("resource")
            .filter(({name}) => /kvdemo.*[.](js|css)$/.test(name)).map(({transferSize}) => transferSize > 0)"""
        first = visitor.page.evaluate(sent)
        visitor.reload()
        assert len(first) > 50 and all(first) and visitor.page.evaluate(sent) == [False] * len(first)


def test_a_change_to_any_module_gives_them_all_a_new_address(tmp_path, monkeypatch):
    web = shutil.copytree(routes.WEB, tmp_path / "web")
    monkeypatch.setattr(routes, "WEB", web)
    address = routes.page_folder.__wrapped__
    before = address()
    assert address() == before
    (web / "lib" / "dom.js").write_text("// changed")
    assert address() != before
