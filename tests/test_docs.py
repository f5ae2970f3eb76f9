"""The docs: every page's opening example runs, the walkthroughs work, and every link and path leads somewhere.

A page's opening example is its first code block, which must come before its first section. It is one of:

- `python`, which is executed;
- `sh`, made of `kvdemo` commands and of files written with `cat > NAME <<'EOF'`.

It runs in a folder that has only `examples`, and every model that it loads by name is the tiny Llama.
"""

import contextlib
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import evidence
import pytest
import transformers
from conftest import ROOT, SMOL

import kvdemo
from kvdemo.api import runs
from kvdemo.cli import main
from kvdemo.engine import scheduler
from kvdemo.server.page.evidence import llama_cpp_drift, shipped

PAGES = sorted((ROOT / "docs").glob("*.md"))
MARKDOWN = [ROOT / "README.md", *PAGES, ROOT / "tests/data/README.md"]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)
HEREDOC = re.compile(r"^cat > (\w[\w.-]*) <<'EOF'\n(.*?)^EOF\n", re.DOTALL | re.MULTILINE)


class Block(NamedTuple):
    language: str
    code: str


def read(page):
    return (ROOT / "docs" / page).read_text(encoding="utf-8")


def blocks(text):
    return [Block(*found) for found in FENCE.findall(text)]


def section(text, title):
    return text.partition(f"\n## {title}\n")[2].partition("\n## ")[0]


def opening_example(page):
    found = blocks(read(page).partition("\n## ")[0])
    assert found and found[0].language in ("python", "sh"), f"{page.name} does not open with an example"
    return found[0]


@dataclass
class Outcome:
    printed: str = ""
    reports: list = field(default_factory=list)  # of every run that the example made
    answers: list = field(default_factory=list)  # from kept caches


def run_example(example, outcome, model_folder):
    if example.language == "python":
        exec(example.code, {})
    else:
        for name, text in HEREDOC.findall(example.code):
            Path(name).write_text(text, encoding="utf-8")
        for line in HEREDOC.sub("", example.code).replace("\\\n", "").splitlines():
            if words := shlex.split(line, comments=True):
                run_command(words, outcome, model_folder)


def run_command(words, outcome, model_folder):
    assert "kvdemo" in words, f"Only kvdemo's commands can be run, not {shlex.join(words)}"
    start = words.index("kvdemo")
    environment, arguments = dict(word.split("=", 1) for word in words[:start]), words[start + 1 :]
    if arguments[0] == "serve":
        outcome.reports.append(ask_a_server(arguments, environment, model_folder))
        return
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, environment))
        if arguments[-2:-1] == [">"]:
            *arguments, _, name = arguments
            stack.enter_context(contextlib.redirect_stdout(stack.enter_context(open(name, "w", encoding="utf-8"))))
        assert main(arguments) == 0


def ask_a_server(arguments, environment, model_folder):
    """Start it on a free port of the loopback, and have it answer one request."""
    import driver
    from gradio_client import Client

    assert arguments == ["serve"] and "GRADIO_SERVER_NAME" not in environment
    environment = {**environment, "KVDEMO_MODELS": model_folder}
    with (
        driver.serve([model_folder], command=[sys.executable, "-m", "kvdemo", *arguments], **environment) as app,
        contextlib.closing(Client(app.url, verbose=False, analytics_enabled=False)) as client,
    ):
        assert "kv-page" in json.dumps(client.config)
        request = {"context": "The spare key is under the third flowerpot.", "question": "Where?", "max_new_tokens": 4}
        return kvdemo.Report.from_dict(client.predict(request, api_name="/run"))


@pytest.fixture
def outcome(tiny, tmp_path, monkeypatch, own_registry):
    """Moves to a scratch folder, puts the tiny model in place of any other, and collects the reports."""
    outcome, model, last_event = Outcome(), tiny(), scheduler.last_event

    def collect(run):
        event = last_event(run)
        (outcome.reports if run.plan.request else outcome.answers).append(event.report if run.plan.request else event)
        return event

    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(runs.models, "get", lambda *_, **__: model)
    monkeypatch.setattr("kvdemo.models.load.load_model", lambda *_, **__: model)
    monkeypatch.setattr(scheduler, "last_event", collect)
    return outcome


def check_any(outcome):
    """Every lane has answered, and has removed the share that it was asked to."""
    assert outcome.reports, "The example ran no request"
    for lane in (lane for report in outcome.reports for lane in report.lanes):
        assert lane.token_ids
        assert lane.ratio is None or lane.achieved_ratio == pytest.approx(lane.ratio, abs=0.05)


def check_concepts(outcome):
    assert re.findall(r"^(\w+) +[\d.]+%", outcome.printed, re.M) == ["full", "q4_0", "snapkv", "kvzip", "auto"]
    assert outcome.printed.endswith(kvdemo.verdict(outcome.reports[0]).text + "\n")


def check_python(outcome):
    """The last turn of the chat has read the turn before it."""
    asked, first, second = (len(answered.checkpoint.ids) for answered in outcome.answers)
    assert second > max(asked, first) and Path("notes.safetensors").is_file()


def check_strategies(outcome):
    assert "--kv-cache-dtype fp8" in outcome.printed and outcome.reports[0].lanes[-1].size <= 0.25


def check_development(outcome):
    recipe, *tokens = outcome.printed.splitlines()
    assert recipe.startswith("Recipe(scorer=Scorer(sinks=4")
    assert tokens == [f"token {index} {piece!r}" for index, piece in enumerate(outcome.reports[0].lanes[0].pieces)]


def check_evaluation(outcome):
    results = kvdemo.Results.load("results")
    rows = [(row["strategy"], row["options"].get("window")) for row in results[1:]]
    assert rows == [("snapkv", 16), ("snapkv", 64), ("kvzip", None), ("q4_0", None)]
    assert {row["cases"] for row in results} == {2} and outcome.printed == results.verdict + "\n"


def check_results(outcome):
    assert "transformers" in outcome.printed and re.search(r"\d \([\d.]+-[\d.]+\)", outcome.printed)


def check_reference(outcome):
    first, replay = ([lane.token_ids for lane in report.lanes] for report in outcome.reports)
    assert first == replay and len(outcome.reports[1].context_ids) > 400


def case(page):
    serves = any("kvdemo serve" in block.code for block in blocks(read(page))[:1])
    return pytest.param(page, id=page.name, marks=[pytest.mark.slow] * serves)


@pytest.mark.parametrize("page", [case(page) for page in PAGES])
def test_the_opening_example(page, outcome, folder, capsys):
    example = opening_example(page)
    capsys.readouterr()
    run_example(example, outcome, folder())
    outcome.printed = capsys.readouterr().out
    if page.name not in ("results.md", "python.md"):  # they build no report
        check_any(outcome)
    if check := globals().get(f"check_{page.stem}"):
        check(outcome)


@pytest.mark.parametrize(("number", "name"), [(0, "value_norm:sinks=7"), (1, "everything")])
def test_the_documented_plugins_pass_the_check(number, name, outcome, capsys):
    Path("mine.py").write_text(
        [block.code for block in blocks(read("plugins.md")) if block.language == "python"][number]
    )
    with mock.patch.dict(os.environ):
        assert main(["check", name, "--plugin", "mine.py"]) == 0
    assert capsys.readouterr().out.count(" passes: ") == 9


@pytest.mark.slow
@pytest.mark.parametrize(
    ("page", "title"), [("../README.md", "Take it into your own code"), ("python.md", "Your own `generate`")]
)
def test_the_lines_from_a_hub_model_to_a_compressed_generate(page, title):
    [block] = blocks(section(read(page), title))
    document = (ROOT / "examples/lighthouse.txt").read_text()
    names = {"kvdemo": kvdemo, "name": SMOL, "document": document}
    names |= {name: getattr(transformers, name) for name in ("AutoModelForCausalLM", "AutoTokenizer")}
    exec(block.code, names)
    answer = names["tokenizer"].decode(names["output"][0, names["inputs"]["input_ids"].shape[1] :])
    assert "5831" in answer and names["cache"].size <= 0.5


def follow(block, root):
    """Write a `python` block to the file that its first line names, or apply a `diff` block to that file."""
    first, _, rest = block.code.partition("\n")
    path = root / first.split()[1]
    if block.language == "python":
        path.write_text(rest, encoding="utf-8")
        return
    text = path.read_text(encoding="utf-8")
    for hunk in rest.split("@@\n"):
        before, after = ("".join(line[1:] for line in hunk.splitlines(True) if line[0] != sign) for sign in "+-")
        assert text.count(before) == 1, f"{path.name} does not hold these lines exactly once:\n{before}"
        text = text.replace(before, after)
    path.write_text(text, encoding="utf-8")


AFTER_THE_WALKTHROUGHS = """
import sys
sys.path[:0] = [".", "tests", "tests/models"]
import kvdemo, test_families, tiny

tiny.save("gemma", "gemma")
model = kvdemo.load_model("gemma", "cpu", backend="native")
test_families.test_lanes_equal_a_masked_stock_run("gemma", lambda name: model, lambda name: name)
lanes = [{"strategy": "long_values", "options": {"keys": "tenths"}}, {"strategy": "tenths"}]
kvdemo.run({**test_families.REQUEST, "lanes": lanes}, model).save("report.json")
"""


@pytest.mark.slow
def test_the_walkthroughs_add_a_strategy_a_format_and_a_family(tmp_path):
    for name in ("kvdemo", "tests"):
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("web", "released"))
    for title in ("Add a strategy or a format", "Add a model family"):
        for block in blocks(section(read("development.md"), title)):
            follow(block, tmp_path)
    environment = {**os.environ, "KVDEMO_KERNELS": "plain"}  # a copy would compile the kernels again
    subprocess.run([sys.executable, "-c", AFTER_THE_WALKTHROUGHS], cwd=tmp_path, env=environment, check=True)
    long_values, rounded = kvdemo.Report.load(tmp_path / "report.json").lanes
    assert (long_values.achieved_ratio, long_values.size) == (0.5, 0.375)
    assert (rounded.achieved_ratio, rounded.size) == (0, 0.5) and 0 < rounded.drift < 0.1


def prose(path):
    return FENCE.sub("", path.read_text(encoding="utf-8"))


def anchors(path):
    headings = re.findall(r"^#+ (.*)", prose(path), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", MARKDOWN, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_and_their_anchors_resolve(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []


def test_the_readme_lists_every_page():
    listed = re.findall(r"\(docs/(\w+\.md)\)", section(prose(ROOT / "README.md"), "Docs"))
    assert sorted(listed) == [page.name for page in PAGES]


@pytest.mark.parametrize("page", MARKDOWN, ids=lambda page: str(page.relative_to(ROOT)))
def test_source_paths_exist(page):
    paths = re.findall(r"`((?:kvdemo|tests|docs)/[\w./-]*)`", prose(page))
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_the_paths_in_the_diagram_and_the_tables_of_the_layout_exist():
    text = read("development.md")
    [diagram] = blocks(section(text, "Architecture"))
    paths = [f"kvdemo/{path}" for path in re.findall(r"\w+/[\w./]*", diagram.code)]
    for parent, rows in re.findall(r"^\| In `(.*?)` \|.*\n((?:\|.*\n)+)", text, re.M):
        paths += [parent + name for row in rows.splitlines() for name in re.findall("`(.*?)`", row.split("|")[1])]
    assert [path for path in paths if not (ROOT / path).exists()] == []
    packages = {f"kvdemo/{file.parent.name}" for file in ROOT.glob("kvdemo/*/__init__.py")}
    assert packages <= set(paths)


def test_the_evidence_is_that_of_the_page():
    tables = [[results["about"], "", *evidence.table(results)] for results in shipped()]
    tables += [evidence.differences()]
    tables += [[f"| {' | '.join(row)} |"] for row in llama_cpp_drift()]
    assert [lines[0] for lines in tables if "\n".join(lines) not in read("results.md")] == []
