"""The Space's models, and a Hub cache that cannot be written."""

import fnmatch
import os
import runpy
import shutil
from pathlib import Path

import huggingface_hub
import pytest
from conftest import ROOT

import kvdemo
from kvdemo.api.reader import READER
from kvdemo.models import hub
from kvdemo.models.catalogue import SPACE_MODELS, listed_models

COMMIT = "0" * 40


def test_the_space_preloads_all_that_its_models_need(monkeypatch):
    from rehearsal import PRELOADED

    monkeypatch.delenv("KVDEMO_MODELS", raising=False)
    assert list(PRELOADED) == [*listed_models(gpu=True, zero_gpu=True), READER] == [*SPACE_MODELS, READER]
    for files in PRELOADED.values():
        assert {"config.json", "model.safetensors", "tokenizer_config.json", "vocab.json", "merges.txt"} <= set(files)
        assert all(any(fnmatch.fnmatch(file, kind) for kind in (*hub._SMALL_FILES, *hub._WEIGHTS)) for file in files)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """It says that it is read-only, also to root."""
    access = os.access
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(
        os,
        "access",
        lambda path, *more, **named: not Path(path).is_relative_to(tmp_path) and access(path, *more, **named),
    )
    return tmp_path


def test_a_model_in_a_read_only_cache_is_used_as_it_lies(cache, folder, monkeypatch):
    """The Hub is not asked, since a newer commit could not be stored."""
    shutil.copytree(folder(), cache / "models--some--model" / "snapshots" / COMMIT)
    (cache / "models--some--model" / "refs").mkdir()
    (cache / "models--some--model" / "refs" / "main").write_text(COMMIT)
    for name in ("hf_hub_download", "snapshot_download"):
        monkeypatch.setattr(huggingface_hub, name, lambda *arguments, **named: pytest.fail("it asked the Hub"))
    assert kvdemo.load_model("some/model", "cpu").revision == COMMIT


def test_a_model_that_a_read_only_cache_lacks_is_downloaded_elsewhere(cache, folder, monkeypatch):
    def snapshot(name, *, cache_dir, **named):
        return shutil.copytree(folder(), Path(cache_dir, COMMIT), dirs_exist_ok=True)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda name, file, **named: snapshot(name, **named) / file)
    assert kvdemo.load_model("some/model", "cpu").revision == COMMIT and not list(cache.iterdir())


def test_spaces_is_told_to_delete_nothing_from_a_read_only_cache(cache, tiny, monkeypatch):
    from spaces.config import Config

    from kvdemo.server.hosts import before_fork

    blob, setting = Path.home() / ".cache/huggingface/hub/models--a--b/blobs/c", "zerogpu_mmap_autoprune_pattern"
    monkeypatch.setattr(Config, setting, getattr(Config, setting))
    monkeypatch.setenv("KVDEMO_KERNELS", "numba")
    assert blob.match(getattr(Config, setting))
    before_fork.prepare([tiny()])
    assert not blob.match(getattr(Config, setting))


@pytest.mark.parametrize(
    ("system", "machine", "python", "advice"),
    [
        ("Darwin", "x86_64", "macosx-10.13-universal2", "Intel Mac"),
        ("Windows", "ARM64", "win-arm64", "x64 build of Python"),
        ("Darwin", "arm64", "macosx-10.13-universal2", None),
        ("Windows", "ARM64", "win-amd64", None),
        ("Linux", "x86_64", "linux-x86_64", None),
    ],
)
def test_an_install_stops_with_the_reason_where_pypi_has_no_torch(system, machine, python, advice, monkeypatch):
    obstacle = runpy.run_path(ROOT / "setup.py")["obstacle"]
    for name, value in {
        "platform.system": system,
        "platform.machine": machine,
        "sysconfig.get_platform": python,
    }.items():
        monkeypatch.setattr(name, lambda value=value: value)
    assert obstacle() is None  # with a torch of the user's own
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    assert advice in obstacle() if advice else obstacle() is None
