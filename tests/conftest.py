import functools
import gc
import os
from pathlib import Path

import pytest
import tiny as tiny_models
import torch
from hypothesis import HealthCheck, settings

import kvdemo
from kvdemo import kernels
from kvdemo.cli import main

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")
gc.set_threshold(20_000)  # as the command does
os.environ["KVDEMO_READER"] = "off"  # only the tests of find_answer download its model, and they name it

ROOT = Path(__file__).parent.parent
DATA = ROOT / "tests" / "data"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


def pytest_collection_modifyitems(items):
    tests = set()
    for item in items:
        if (test := item.nodeid.partition("[")[0]) in tests:
            item.add_marker(pytest.mark.further)
        tests.add(test)
        if {"smol", "gpt2", "smolvlm", "browser"} & set(item.fixturenames):
            item.add_marker(pytest.mark.slow)
        if item.get_closest_marker("kernels") and (torch.__version__ < "2.10" or not kernels.allowed()):
            item.add_marker(pytest.mark.skip(reason="the kernels need torch 2.10, and numba in KVDEMO_KERNELS"))
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="no CUDA device"))
    slow_files = {item.path for item in items if item.get_closest_marker("slow")}
    items.sort(key=lambda item: item.path not in slow_files)  # so that no worker is left alone with one at the end


@pytest.fixture(scope="module", autouse=True)
def _freeze_what_lasts():
    """Or each full collection, as in every `load_model`, walks through all the libraries imported so far."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def shared():
    folder = ROOT.parent / "shared" / "reference"
    if not folder.is_dir():
        pytest.skip("../shared/reference is absent")
    return folder


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """The folder of a tiny model, by its name in tiny.py."""

    @functools.cache
    def make(name):
        path = tmp_path_factory.mktemp(name)
        tiny_models.save(name, path)
        return str(path)

    return lambda name="llama": make(name)


@pytest.fixture(scope="session")
def tiny(folder):
    return functools.cache(lambda name="llama": kvdemo.load_model(folder(name), "cpu"))


@pytest.fixture(scope="session")
def stock(folder):
    """The same tiny model in transformers' own class, with eager attention."""
    import oracle
    import transformers as hf

    @functools.cache
    def load(name="llama"):
        sees = name in ("llava", "qwen2_5_vl")
        return oracle.stock(folder(name), hf.AutoModelForImageTextToText if sees else hf.AutoModelForCausalLM)

    return load


@pytest.fixture(scope="session")
def smol():
    return kvdemo.load_model(SMOL, "cpu")


@pytest.fixture(scope="session")
def gpt2():
    return kvdemo.load_model(GPT2, "cpu")


@pytest.fixture(scope="session")
def smolvlm():
    return kvdemo.load_model(SMOLVLM, "cpu")


@pytest.fixture(scope="session")
def picture(tmp_path_factory):
    from PIL import Image

    path = tmp_path_factory.mktemp("picture") / "noise.png"
    pixels = torch.randint(256, (40, 56, 3), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)
    Image.fromarray(pixels.numpy()).save(path)
    return str(path)


@pytest.fixture
def own_registry(monkeypatch):
    """What the test registers or loads is forgotten afterwards."""
    from kvdemo.schema import plugins, registry

    registry.available()
    monkeypatch.setattr(registry, "_registry", dict(registry._registry))
    monkeypatch.setattr(plugins, "_loaded", {})


@pytest.fixture
def command(capsys, folder, tmp_path, monkeypatch):
    """Runs in a scratch folder, on a tiny model. Gives the status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KVDEMO_DTYPE", "")  # which --dtype sets
    model = folder()
    capsys.readouterr()

    def run(name, *arguments):
        named = [] if "--model" in arguments else ["--model", model]
        return main([name, *named, *map(str, arguments)]), *capsys.readouterr()

    return run


@pytest.fixture(scope="session")
def browser():
    import driver

    with driver.chromium() as launched:
        yield launched


@pytest.fixture(scope="session")
def page_app(folder, tmp_path_factory):
    """One server on tiny models for the page's tests, with a gate that holds a run at a chosen token."""
    import driver

    gate = driver.Gate(tmp_path_factory.mktemp("gate"))
    names = ("llama", "llava", "qwen3", "lfm2", "deepseek_v3", "gpt_oss", "qwen2_5_vl", "gemma3", "mistral")
    with driver.serve(list(map(folder, names)), **gate.environment) as running:
        running.gate = gate
        yield running


@pytest.fixture
def gate(page_app):
    yield page_app.gate
    page_app.gate.set("open")


@pytest.fixture
def page_request(folder):
    lanes = [{"strategy": name} for name in ("full", "streaming_llm", "adakv", "prefixkv")]
    text = {"context": "go go go stop go " * 8, "question": "Stop?"}
    return {"model": folder(), **text, "lanes": lanes, "max_new_tokens": 12, "ignore_eos": True}


@pytest.fixture
def visitor(page_app, visit):
    return visit(page_app.url)


@pytest.fixture
def ran(visitor, page_request):
    """A visitor whose run has just ended."""
    visitor.load(page_request)
    visitor.generate()
    return visitor


@pytest.fixture(scope="session")
def space(folder):
    """A server under the ZeroGPU mock, which starts a new worker for each call."""
    import driver

    with driver.serve([folder()], ["--cold"], SPACE_ID="someone/kvdemo") as running:
        yield running


@pytest.fixture(scope="session")
def tabs(browser):
    import driver

    return driver.Tabs(driver.new_context(browser))


@pytest.fixture
def visit(browser, tabs):
    """Opens pages, and checks afterwards that none threw an error or asked another host for anything."""
    import driver

    visitors = []

    def open_page(url, width=driver.SCREEN["width"], height=driver.SCREEN["height"], media=None, **settings):
        """`media` is what the visitor's system prefers. Only `settings` need a browser context of their own."""
        page = driver.new_context(browser, **settings).new_page() if settings else tabs.take()
        page.set_viewport_size({"width": width, "height": height})
        page.emulate_media(**{"color_scheme": "light", "reduced_motion": "no-preference"} | (media or {}))
        visitors.append(driver.Visitor(page, url))
        return visitors[-1]

    yield open_page
    for visitor in visitors:
        tabs.give_back(visitor)
    for visitor in visitors:
        assert visitor.errors == []
        assert [url for url in visitor.requested if url.startswith("http") and "//127.0.0.1:" not in url] == []


@pytest.fixture
def same_codes(monkeypatch):
    """A vector that all but equals an earlier one gets that one's codes.

    Two ways to compute a vector sum in different orders, and that can tip a number into the next code. With those ties
    settled, quantised lanes can be held to the tolerance of plain ones.
    """
    from kvdemo.attention import fused
    from kvdemo.cache.formats.base import TokenFormat

    def settle_ties(cls):
        encode, earlier = cls.encode, {}

        def settled(format, vectors):
            codes, vectors = encode(format, vectors), vectors.float()
            known, known_codes = earlier.get((format, vectors.shape[1]), (vectors, codes))
            if len(known) and len(vectors):
                distances, nearest = torch.cdist(vectors, known, compute_mode="donot_use_mm_for_euclid_dist").min(1)
                alike = distances <= 1e-4 * vectors.norm(dim=1)
                codes = torch.where(alike[:, None], known_codes[nearest], codes)
            earlier[format, vectors.shape[1]] = torch.cat([known, vectors]), torch.cat([known_codes, codes])
            return codes

        monkeypatch.setattr(cls, "encode", settled)

    def encoders(cls):
        return [cls] * ("encode" in vars(cls)) + [found for child in cls.__subclasses__() for found in encoders(child)]

    kvdemo.Lane("full")  # loads the built-in formats
    for cls in encoders(TokenFormat):
        settle_ties(cls)
    monkeypatch.setattr(fused, "serves", lambda part: False)  # the compiled step has its own encoder, and its own tests
