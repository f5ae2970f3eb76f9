"""`make space`: builds and starts the Space as the Hub would, with no GPU, and then visits it.

python tests/rehearsal.py [--out FOLDER]. It rehearses the last commit, since that is what an upload holds.
web/test_space.py is its quick form, with this environment and one small model.
"""

import argparse
import contextlib
import hashlib
import io
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import driver
import huggingface_hub as hub
import space_visit
from driver import ROOT

FRONT_MATTER = hub.metadata_load(ROOT / "README.md")
# The Hub's builder installs these together with requirements.txt.
BUILDER_PINS = ["torch<=2.13.0", f"gradio[oauth,mcp]=={FRONT_MATTER['sdk_version']}", "spaces==0.51.3"]
PRELOADED = {name: files.split(",") for name, files in map(str.split, FRONT_MATTER["preload_from_hub"])}
# Root may write anywhere, unless it gives that right up. A Space does not run as root.
UNPRIVILEGED = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override"]


def unpack_archive(folder):
    archive = subprocess.run(["git", "archive", "HEAD"], cwd=ROOT, check=True, capture_output=True).stdout
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder, filter="data")
    return folder


def install(source):
    """The Python of an environment like the builder's. It takes several GB, so it is kept while nothing changes."""
    version, requirements = FRONT_MATTER["python_version"], source / "requirements.txt"
    wanted = hashlib.sha256(f"{version} {BUILDER_PINS} {requirements.read_text()}".encode()).hexdigest()
    venv = ROOT / "build" / "space" / "venv"
    if not (venv / wanted).exists():
        base, chosen = shutil.which(f"python{version}"), {**os.environ, "PYENV_VERSION": version}
        if not base or subprocess.run([base, "-m", "venv", "--clear", venv], env=chosen).returncode:
            print(f"This machine has no Python {version}, so {sys.version.split()[0]} stands in for it.")
            subprocess.run([sys.executable, "-m", "venv", "--clear", venv], check=True)
        subprocess.run([venv / "bin" / "pip", "install", "--quiet", "-r", requirements, *BUILDER_PINS], check=True)
        (venv / wanted).touch()
    return venv / "bin" / "python"


def preload(cache, names):
    """Only the files that the front matter lists. They come by way of your own cache, so each is downloaded once."""
    for name in names:
        for file in PRELOADED[name]:
            ours = Path(hub.hf_hub_download(name, file))
            blob = cache / ours.parents[2].name / "blobs" / ours.resolve().name
            blob.parent.mkdir(parents=True, exist_ok=True)
            with contextlib.suppress(OSError):  # from another disk, it is downloaded again
                blob.hardlink_to(ours.resolve())
            hub.hf_hub_download(name, file, cache_dir=cache)


@contextlib.contextmanager
def read_only(folder):
    """Gives the start of a command whose process cannot write there."""
    prefix, folders = UNPRIVILEGED * (os.geteuid() == 0), [Path(path) for path, _, _ in os.walk(folder)]
    try:
        for path in folders:
            path.chmod(0o555)
        written = subprocess.run([*prefix, "touch", folder / "probe"], capture_output=True, env={"PATH": os.defpath})
        assert b"Permission denied" in written.stderr, f"{folder} could not be made read-only: {written.stderr}"
        yield prefix
    finally:
        for path in folders:
            path.chmod(0o755)


@contextlib.contextmanager
def space(source, python, home, names=tuple(PRELOADED), models=(), **settings):
    """Without `models`, it offers its own. Each call gets a new worker, as when the GPUs are busy."""
    caches = home / ".cache" / "huggingface"
    preload(caches / "hub", names)
    settings |= {"HF_HOME": str(caches), "HF_HUB_CACHE": str(caches / "hub"), "TRITON_CACHE_DIR": str(home / "triton")}
    settings |= {"HOME": str(home), "TMPDIR": str(home), "PYTHONPATH": "", "SPACE_ID": "someone/kvdemo"}
    ours = {name for name in os.environ if name.startswith("KVDEMO_")} - {"KVDEMO_MODELS", *settings}
    with read_only(caches) as prefix:
        command = ["env", *(f"--unset={name}" for name in ours), *prefix, str(python), FRONT_MATTER["app_file"]]
        with driver.serve(models, ["--cold", "--pretend-gpu"], command, source, **settings) as app:
            compiled = sorted(home.glob("triton/*/*.cubin"))
            yield app
            assert "Traceback" not in app.log and "FAULT" not in app.log, app.log
            assert not list(home.glob("kvdemo-hub-*")), "a model was downloaded, though the front matter preloads it"
            assert sorted(home.glob("triton/*/*.cubin")) == compiled, "a worker compiled a kernel on a visitor's quota"
            assert "the worker imports" not in app.log, app.log


def main(out):
    out.mkdir(parents=True, exist_ok=True)
    (work := ROOT / "build" / "space").mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=work) as folder:
        source = unpack_archive(Path(folder, "app"))
        print("Installing the requirements beside the builder's pins", flush=True)
        python = install(source)
        print("Preloading the models, and starting the Space", flush=True)
        with space(source, python, Path(folder)) as app, driver.chromium() as browser:
            try:
                space_visit.visit(browser, app, out)
                space_visit.ask_every_model(app)
            finally:
                (out / "space.log").write_text(app.log)
    print(f"The rehearsal passed. Its screenshots and the Space's log are in {out}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=ROOT / "build" / "space" / "screenshots")
    main(parser.parse_args().out)
