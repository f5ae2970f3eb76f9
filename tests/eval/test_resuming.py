"""`eval` and `profile` reuse what they have journalled, and only while it is still true."""

import json
import shutil
import sys

import pytest
from safetensors.torch import load_file, save_file

import kvdemo
from kvdemo.io.journal import Journal
from kvdemo.schema import plugins, registry
from kvdemo.studies.prefixkv_profile import Profiler

PLUGIN = """
import kvdemo
from plugin_helper import SIGN

@kvdemo.register
class Mine(kvdemo.Evicting):
    name = "mine"

    def score(self, layer):
        return SIGN * layer.keys.norm(dim=-1)
"""
PROMPTS = [{"context": text} for text in ("One prompt, long enough to prune.", "Another, of quite other words.") * 2]


def evaluate(model, out, strategy="knorm"):
    """The lane's drift, and how many results had to be computed."""
    before = len(Journal(out / "journal.jsonl", dict).records)
    row = {"context": "Some text to prune, and more besides.", "question": "What?"}
    results = kvdemo.evaluate(model, [row], strategy, ratios=[0.5], max_new_tokens=2, out=out)
    return results[1]["drift"], len(Journal(out / "journal.jsonl", dict).records) - before


@pytest.mark.parametrize("source", ["my_plugin.py", "my_plugin"])
@pytest.mark.parametrize(("file", "old"), [("my_plugin.py", "return "), ("plugin_helper.py", "SIGN = ")])
def test_an_edited_plugin_is_evaluated_again(source, file, old, tiny, tmp_path, monkeypatch):
    def as_a_new_process():
        with monkeypatch.context() as patch:
            patch.setattr(registry, "_registry", dict(registry._registry))
            patch.setattr(plugins, "_loaded", {})
            plugins.load_plugin(source)
            for name in ("my_plugin", "plugin_helper"):
                sys.modules.pop(name, None)
            return evaluate(tiny(), tmp_path, "mine")

    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "my_plugin.py").write_text(PLUGIN)
    (tmp_path / "plugin_helper.py").write_text("SIGN = 1")
    drift, _ = as_a_new_process()
    assert as_a_new_process() == (drift, 0)
    (tmp_path / file).write_text((tmp_path / file).read_text().replace(old, old + "-"))
    edited, computed = as_a_new_process()
    assert edited != drift and computed == 1  # the full lane's result stands


def test_another_version_evaluates_again(tiny, tmp_path, monkeypatch):
    evaluate(tiny(), tmp_path)
    monkeypatch.setattr(kvdemo, "__version__", "99.0")
    assert evaluate(tiny(), tmp_path)[1] == 2


def test_new_weights_in_the_same_folder_are_evaluated_again(folder, tmp_path):
    copy = shutil.copytree(folder(), tmp_path / "model")
    drift, _ = evaluate(kvdemo.load_model(copy), copy)
    assert evaluate(kvdemo.load_model(copy), copy) == (drift, 0)
    weights = {name: weight * 1.5 for name, weight in load_file(copy / "model.safetensors").items()}
    save_file(weights, copy / "model.safetensors", {"format": "pt"})
    retrained, computed = evaluate(kvdemo.load_model(copy), copy)
    [earlier] = copy.glob("results-*.json")
    assert retrained != drift == json.loads(earlier.read_text())["summary"][1]["drift"] and computed == 2


def test_a_new_revision_on_the_hub_is_evaluated_again(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(tiny(), "name", "some/model")
    computed = []
    for revision in ("a" * 40, "a" * 40, "b" * 40):
        monkeypatch.setattr(tiny(), "revision", revision)
        computed.append(evaluate(tiny(), tmp_path)[1])
    assert computed == [2, 0, 2]


def profile(model, out, prompts=PROMPTS):
    """The log's lines and the budgets."""
    profiler = Profiler(model, prompts, kvdemo.Lane("prefixkv", 0.5), out)
    list(profiler.run())
    return profiler.log.path.read_text().splitlines(), json.loads(profiler.budget_file.read_text())


@pytest.mark.parametrize("writes", [1, 2, 3, 5])
def test_a_profile_killed_at_any_write_counts_each_prompt_once(writes, tiny, tmp_path, monkeypatch):
    write, left = Journal._write, iter(range(writes))

    def dying(journal, text):
        if next(left, None) is None:
            write(journal, text[:5])
            raise KeyboardInterrupt
        write(journal, text)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Journal, "_write", dying)
        profile(tiny(), tmp_path / "killed")
    assert profile(tiny(), tmp_path / "killed") == profile(tiny(), tmp_path / "whole")


def test_a_profile_adds_only_new_prompts_to_its_log_and_starts_again_without_it(tiny, tmp_path):
    first, _ = profile(tiny(), tmp_path)
    lines, budgets = profile(tiny(), tmp_path, [PROMPTS[0], {"context": "A third, which the log has not seen."}])
    assert len(first) == 4 and lines[:-1] == first
    assert budgets == pytest.approx([sum(layer) / 5 for layer in zip(*map(json.loads, lines), strict=True)])
    [log] = tmp_path.glob("*.jsonl")
    log.unlink()
    assert profile(tiny(), tmp_path)[0] == first
