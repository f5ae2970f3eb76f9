"""The kernels as other processors get them. Numba reads its target at import, so each needs a process of its own."""

import os
import platform
import re
import subprocess
import sys
from pathlib import Path

import pytest

from kvdemo import kernels

HERE = Path(__file__).parent
# An x86 processor without AVX2 gets NEON's vectors and tiles.
FEATURES = {"AVX2": "+avx2,+fma,+f16c", "NEON": "+avx,+fma,+f16c"}

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(platform.machine().lower() not in ("x86_64", "amd64"), reason="they run as x86 code"),
    pytest.mark.skipif(not kernels.allowed(), reason="KVDEMO_KERNELS leaves the compiled kernels out"),
]

FOR_ARM = """
import importlib, sys
from llvmlite import binding
from kvdemo.kernels import Kernels, simd

assert simd.REGISTERS == simd.NEON
binding.initialize_all_targets(), binding.initialize_all_asmprinters()
machine = binding.Target.from_triple("arm64-apple-darwin").create_target_machine(cpu="apple-m1")
for name in Kernels._fields:
    code = importlib.import_module(f"kvdemo.kernels.{name}").build().inspect_llvm()
    code = code.replace("llvm.x86.atomic.sub", "count_references")  # Numba's own, which LLVM has already lowered
    assert "llvm.x86" not in code
    module = binding.parse_assembly(code)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    with open(f"{sys.argv[1]}/{name}.s", "w") as file:
        file.write(machine.emit_assembly(module))
"""


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    cache = tmp_path_factory.mktemp("numba")

    def run(variant, *arguments):
        target = {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": FEATURES[variant], "NUMBA_CACHE_DIR": str(cache)}
        result = subprocess.run([sys.executable, *arguments], env=os.environ | target, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    return run


def test_they_compile_to_neon_for_64_bit_arm(python, tmp_path):
    python("NEON", "-c", FOR_ARM, tmp_path)
    for name in ("matmul", "prefill_attention", "decode_attention"):
        assert len(re.findall(r"fmla\.4s", (tmp_path / f"{name}.s").read_text())) >= 20


@pytest.mark.parametrize("variant", FEATURES)
def test_narrower_vectors_give_the_same_results(variant, python):
    files = HERE / "test_kernels.py", HERE / "test_prefill.py"
    assert "skipped" not in python(variant, "-m", "pytest", "-q", *files, "-k", "of_any_shape")
