"""The commands that need no model, as programs of their own."""

import subprocess
import sys

import pytest

SIZE = ["size", "--model", "Llama 3.1 8B", "--strategy", "snapkv:keys=q8_0"]


@pytest.mark.parametrize(("arguments", "also"), [(["--help"], {"torch"}), (SIZE, set())], ids=["help", "size"])
def test_no_model_library_is_imported(arguments, also):
    command = [sys.executable, "-X", "importtime", "-m", "kvdemo", *arguments]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in result.stderr.splitlines()}
    assert "kvdemo" in imported and not imported & {"transformers", "gradio", "numba", *also}
