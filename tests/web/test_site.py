"""The recorded examples on the page, and the page as static files."""

import functools
import gzip
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlparse

import numpy as np
import pytest
from conftest import SMOL
from driver import expect

from kvdemo.cli import main
from kvdemo.models.catalogue import SPACE_MODELS
from kvdemo.server import recordings
from kvdemo.server.tasks.slider_runs import RATIOS

PERCENTS = {str(round(100 * ratio)) for ratio in RATIOS}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("host") / "below" / "the-root"
    assert main(["site", "--out", str(folder)]) == 0
    return folder


@pytest.fixture
def from_disk(site, visit):
    return visit((site / "index.html").as_uri(), offline=True)


def recorded_answers(example, model=SMOL):
    return [lane.text for lane in recordings.recorded_report(recordings.recording_name(example, model)).lanes]


def test_a_static_host_sends_under_three_megabytes_before_the_whole_slider_works(site, visit):
    root = site.parents[1]
    with ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(SimpleHTTPRequestHandler, directory=root)) as host:
        threading.Thread(target=host.serve_forever, daemon=True).start()
        try:
            visitor = visit(f"http://127.0.0.1:{host.server_port}/below/the-root/index.html")
            assert all(
                set(strip) == PERCENTS and "none" not in strip.values() for strip in visitor.wait_for_slider_runs()
            )
            visitor.slide(50)
            assert visitor.states() == ["real"] * 4 and np.max(visitor.heatmap(3, "attention")) > 128
        finally:
            host.shutdown()
    sent = [root / urlparse(url).path[1:] for url in visitor.requested if url.startswith("http")]
    assert 1e6 < sum(len(gzip.compress(file.read_bytes(), 6)) for file in sent) < 3e6
    assert all(file.stat().st_size < 8e6 for file in site.rglob("*")), "a static Space would refuse it"


def test_from_a_disk_it_has_every_example_the_methods_and_the_results(from_disk):
    visitor = from_disk
    assert visitor.answers() == recorded_answers("1-buried-fact")
    expect(visitor["#verdict"]).to_contain_text("A recording of SmolLM2-135M-Instruct")
    for title in visitor["#example button"].all_text_contents()[1:]:
        visitor.choose_example(title)
        expect(visitor["#verdict"]).to_have_attribute("data-state", "real")
        assert set(visitor.wait_for_slider_runs()[0]) >= PERCENTS
    expect(visitor["#verdict"]).to_contain_text("A recording of SmolVLM")
    visitor.choose_example("4 bits")
    visitor["#model"].select_option(SPACE_MODELS[0])
    expect(visitor["#verdict"]).to_contain_text("A recording of SmolLM2-1.7B")
    assert visitor.answers() == recorded_answers("4-four-bits", SPACE_MODELS[0])
    visitor.tab("methods")
    expect(visitor["#method-snapkv .main-svg"].first).to_be_attached()
    visitor.tab("evidence")
    expect(visitor["#evidence .kv-evidence"]).to_contain_text("XQuAD")
    assert [url for url in visitor.requested if not url.startswith(("file:", "data:", "blob:"))] == []


def test_it_says_how_to_run_ones_own_text(from_disk):
    expect(from_disk["#own-text"]).to_be_visible()
    expect(from_disk["#own-text"]).to_contain_text("kvdemo serve")
    from_disk.slide(63)
    expect(from_disk["#verdict"]).to_contain_text("Preview")
    expect(from_disk["#verdict"]).not_to_contain_text("Generate")
    from_disk["#question textarea"].fill("Who calls?")
    from_disk.start()
    assert "To run your own text" in from_disk.finish()[1]


def test_a_recording_has_the_heads_that_its_overview_points_to_and_says_what_it_lacks(from_disk):
    visitor = from_disk
    visitor.slide(60)
    strongest = np.array(visitor.heatmap(3, "attention"))
    visitor.enlarge(3)
    visitor["#strong-head-2"].click()
    expect(visitor["#lane-dialog"]).to_contain_text(f"looked: {visitor['#strong-head-2'].text_content().lower()}")
    visitor.page.keyboard.press("Escape")
    one = np.array(visitor.heatmap(3, "attention"))
    assert one.max() > 128 and (one <= strongest).all() and (one < strongest).any()
    visitor["#scope"].select_option("0")
    expect(visitor["#scope-note"]).to_contain_text("A recording keeps only the heads that Enlarge points to")


def test_it_replaces_an_earlier_site_but_no_other_page(site, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("kvdemo.server.site.page_files", dict)
    (tmp_path / "index.html").write_text("Mine")
    assert main(["site", "--out", str(tmp_path)]) == 2 and "Move it" in capsys.readouterr().err
    assert [file.read_text() for file in tmp_path.iterdir()] == ["Mine"]
    (tmp_path / "index.html").write_bytes((site / "index.html").read_bytes() + b"old")
    assert main(["site", "--out", str(tmp_path)]) == 0
    assert (tmp_path / "index.html").read_bytes() == (site / "index.html").read_bytes()


def test_on_a_model_with_no_recording_another_models_stands_in_until_generate(visitor, folder):
    assert visitor.answers() == recorded_answers("1-buried-fact") and visitor.tasks_started == 0
    expect(visitor["#verdict"]).to_contain_text("A recording of SmolLM2-135M-Instruct")
    visitor.slide(63)
    expect(visitor["#verdict"]).to_contain_text("Press Generate")
    visitor.choose_example("4 bits")
    expect(visitor["#verdict"]).to_have_attribute("data-state", "real")
    visitor.generate()
    visitor["#stop"].click()
    assert Path(visitor.report()["request"]["model"]) == Path(folder())
    visitor.slide(50, release=False)
    expect(visitor["#verdict"]).not_to_contain_text("recording")


@pytest.mark.parametrize("slow", ["upload", "open_file", "recording"])
def test_what_is_slow_to_arrive_does_not_replace_an_example_that_was_chosen_later(slow, visitor, page_request):
    held = []

    def hold(route):
        is_slow = "recordings/2-" in route.request.url or f'"name":"{slow}"' in (route.request.post_data or "")
        held.append(route) if is_slow else route.continue_()

    visitor.page.route("**/*", hold)
    {
        "upload": lambda: visitor.upload("upload-context", b"A slow text.", "slow.txt"),
        "open_file": lambda: visitor.upload("open-report", page_request, "slow.json"),
        "recording": lambda: visitor.choose_example("Attention sinks"),
    }[slow]()
    while not held:
        visitor.page.wait_for_timeout(20)
    visitor.choose_example("4 bits")
    expect(visitor["#verdict"]).to_have_attribute("data-state", "real")
    with visitor.page.expect_request_finished(lambda request: request == held[0].request):
        held[0].continue_()
    visitor.code()  # a later call has been answered, so the page has dealt with the slow one
    expect(visitor["#example [aria-pressed=true]"]).to_have_text("4 bits against pruning")
    assert visitor.answers() == recorded_answers("4-four-bits")
