"""What a process imports if it needs no model: a command, or the reader of a document."""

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


@pytest.mark.parametrize(("name", "needed"), [("a.txt", set()), ("a.html", {"inscriptis"})])
def test_a_document_imports_only_its_own_reader(name, needed):
    program = f"import sys, kvdemo.io.document as document; document._read(b'<p>A', {name!r}); print(*sys.modules)"
    imported = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert set(imported.split()) & {"inscriptis", "mammoth", "pypdfium2", "kvdemo.io.office", "torch"} == needed
