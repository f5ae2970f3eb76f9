"""Requests and reports are plain data: they read no file, import no torch and need no plug-in."""

import dataclasses
import json
import os
import pickle
import subprocess
import sys

import pytest
from cases import EVICTING, kivi
from conftest import DATA, ROOT
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import ids

import kvdemo
from kvdemo import Lane, Report, Request, RequestError
from kvdemo.engine.plan import resolve
from kvdemo.schema import registry
from kvdemo.schema.groups import described
from kvdemo.schema.slider import SliderPlace

BUILDING = """
import sys
from kvdemo import Evicting, Lane, Report, Request, option, register, verdict

@register
class Mine(Evicting):
    name = "mine"
    depth: int = option(1, low=0)

lanes = [Lane("mine"), Lane("prefixkv", options={"profile": "no such file"})]
request = Request.from_dict(Request(context="a", image="no such file", lanes=lanes).to_dict())
print(verdict(Report.load(sys.argv[1])).text)
assert request.lanes == lanes and "transformers" not in sys.modules
"""


def test_building_opening_and_judging_read_no_named_file_and_load_no_model():
    command = [sys.executable, "-c", BUILDING, DATA / "released/report.json"]
    environment = os.environ | {"KVDEMO_PLUGINS": "no_such_plugin.py"}
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0 and result.stdout.strip(), result.stderr


def test_a_budget_file_is_read_when_it_is_run_and_only_by_the_api(tiny, tmp_path):
    path = tmp_path / "budgets.json"
    request = Request(context_ids=ids(41), lanes=[Lane("prefixkv", options={"profile": path})], max_new_tokens=1)
    with pytest.raises(RequestError, match=r"Lane 1 \(PrefixKV\).*budgets\.json"):
        kvdemo.run(request, tiny())
    path.write_text("[0.25, 0.5, 0.75]")
    report = kvdemo.run(request, tiny())
    assert report.request.lanes[0].options["profile"] == [0.25, 0.5, 0.75]
    assert [len(layer[0]) for layer in report.lanes[0].kept] == [30, 20, 10]
    with pytest.raises(RequestError, match="cannot name a file"):
        resolve(tiny(), request)


def test_a_report_with_a_plugins_lane_opens_and_is_judged_without_it(tiny, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(registry, "_registry", dict(registry._registry))

        @kvdemo.register
        class Oldest(kvdemo.Evicting):
            name = "oldest"
            depth: int = kvdemo.option(1)

            def score(self, layer):
                return -layer.positions

        lanes = [Lane("full"), Lane("oldest", 0.25, options={"depth": 2, **kivi(8)})]
        saved = json.loads(kvdemo.run(Request(context="a b c " * 9, question="b?", lanes=lanes), tiny()).to_json())
        assert Report.from_dict(saved).request.lanes == lanes
    report = Report.from_dict(saved)
    assert report.to_dict() == saved and kvdemo.verdict(report).lanes[1].name == "oldest"
    for replay in (lambda: kvdemo.run(report.request, tiny()), lambda: Request.from_dict(saved)):
        with pytest.raises(RequestError, match=r"Lane 2.*Unknown strategy 'oldest'"):
            replay()


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"max_new_tokens": True}, "max_new_tokens must be a whole number, not True"),
        ({"max_new_tokens": "64"}, "max_new_tokens must be a whole number, not '64'"),
        ({"max_new_tokens": 5000}, "max_new_tokens must be at most 4,096, not 5,000"),
        ({"drift": "no"}, "drift must be true or false"),
        ({"expected": ["a", 5]}, r"expected\[1\] must be text"),
        ({"context_ids": [1, 2.5]}, r"context_ids\[1\] must be a whole number"),
        ({"ratio_changes": [{"ratio": 0.5}]}, "ratio change needs the field 'step'"),
        ({"lanes": [{"strategy": "kivi", "options": {"bits": 3}}]}, r"Lane 1 \(KIVI\): bits must be one of 2, 4, 8"),
        ({"lanes": [{"strategy": "prefixkv", "options": {"profile": [0, "a"]}}]}, r"profile\[1\] must be a number"),
    ],
)
def test_a_wrong_field_is_named_with_what_it_must_be(fields, message):
    with pytest.raises(RequestError, match=message):
        Request.from_dict({"context": "a", **fields})


def test_whole_floats_and_tuples_are_taken_as_meant():
    loose = Request(context_ids=(1, 2.0), max_new_tokens=3.0, temperature=1, expected=("a",), lanes=(Lane("full"),))
    assert json.dumps(loose.to_dict()) == json.dumps(
        Request(context_ids=[1, 2], max_new_tokens=3, temperature=1.0, expected=["a"], lanes=[Lane("full")]).to_dict()
    )


def test_the_pages_controls_follow_from_the_options():
    controls = {control["name"]: control for control in described()["prefixkv"]["options"]}
    assert [controls["sinks"][key] for key in ("type", "default", "low", "high")] == ["int", 4, 0, 1024]
    assert controls["bits"]["choices"] == [1, 2, 3, 4, 8] and controls["bits"]["help"]
    assert (controls["profile"]["type"], controls["exact_budget"]["type"]) == ("budgets", "bool")


@settings(max_examples=25)
@given(st.sampled_from(["full", *EVICTING, "deep_thinking"]), st.floats(0, 0.95), st.integers(1, 90))
def test_sizes_are_recovered_for_a_report_that_lacks_them(tiny, name, ratio, tokens):
    request = Request(context_ids=ids(tokens), question_ids=ids(4, 1), lanes=[Lane(name, ratio)], max_new_tokens=35)
    report = kvdemo.run(request, tiny())
    saved = report.to_dict()
    del saved["lanes"][0]["size"], saved["lanes"][0]["held_bytes"]
    assert Report.from_dict(saved).lanes == report.lanes


def test_a_released_reports_quantised_lane_gets_the_size_that_it_had():
    saved = json.loads((DATA / "released/report.json").read_text())
    assert "size" not in saved["lanes"][2] and len(saved["context_ids"]) == 59
    assert Report.from_dict(saved).lanes[2].size == pytest.approx((32 * 5 / 16 + 27) / 59)


@pytest.mark.parametrize(
    "lane",
    [Lane("Snap-KV", "25%"), Lane("auto"), Lane("full", options={"values": "q8_0"}), Lane("knorm", budget=3)],
    ids=str,
)
def test_a_lane_holds_only_its_fields_and_resolving_it_again_changes_nothing(lane):
    assert lane.label and lane.settings and list(vars(lane)) == [field.name for field in dataclasses.fields(lane)]
    for copy in (Lane(**vars(lane)), dataclasses.replace(lane), pickle.loads(pickle.dumps(lane))):
        assert copy == lane and copy.has_default_size == lane.has_default_size == (lane.strategy == "auto")
        assert copy.settings is lane.settings


def test_a_size_that_was_asked_for_is_no_default_even_if_it_is_the_same():
    usual = Lane("auto")
    assert not Lane("auto", size=float(usual.size)).has_default_size
    assert not usual.at_ratio(usual.slider).has_default_size


def test_an_option_is_checked_even_if_an_equal_one_was_accepted():
    assert Lane("snapkv", options={"window": 1}).settings.window == 1
    for wrong in (True, {"a": 1}):
        with pytest.raises(RequestError, match="window must be a whole number"):
            Lane("snapkv", options={"window": wrong})


@pytest.mark.parametrize(
    ("lanes", "changes", "place"),
    [
        ([Lane("full"), Lane("knorm", budget=4), Lane("h2o", 0.3, pinned=True)], [], (None, None, False, [])),
        ([Lane("full"), Lane("knorm", 0.7), Lane("h2o", 0.7), Lane("tova", 0.2)], [], (0.7, 0.7, False, [3])),
        ([Lane("knorm", size=0.25), Lane("h2o", 0.75)], [], (0.75, 0.75, True, [1])),
        ([Lane("knorm", 0.7), Lane("h2o", 0.2)], [{"step": 1, "ratio": 0.9}], (0.7, 0.9, False, [])),
    ],
)
def test_the_slider_stands_at_the_first_lane_that_it_moves(lanes, changes, place):
    assert SliderPlace.of(Request(context="a", lanes=lanes, ratio_changes=changes)) == SliderPlace(*place)
