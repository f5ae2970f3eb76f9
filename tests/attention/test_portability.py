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
FEATURES = {
    "AVX2": "+avx2,+fma,+f16c",
    "NEON": "+avx,+fma,+f16c",
    "AVX-512": "+avx512f,+avx512vl,+avx512bw,+avx2,+fma,+f16c",
}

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

FOR_AVX_512 = """
import os, sys
from llvmlite import binding
from kvdemo.kernels import matmul

module = binding.parse_assembly(matmul.build().inspect_llvm())
machine = binding.Target.from_default_triple().create_target_machine(features=os.environ["NUMBA_CPU_FEATURES"])
with open(sys.argv[1], "w") as file:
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


def test_with_avx_512_the_dot_products_keep_their_sums_in_registers(python, tmp_path):
    """Every processor with instructions for bfloat16 has these vectors. The code is only compiled, and not run."""
    python("AVX-512", "-c", FOR_AVX_512, tmp_path / "matmul.s")
    blocks = re.split(r"^\.LBB\w+:", (tmp_path / "matmul.s").read_text(), flags=re.MULTILINE)
    loops = [re.split(r"\tj\w+\t", block)[0] for block in blocks]
    dots = [
        loop for loop in loops if "vpmovzxwd" in loop and "vfmadd" in loop and not re.search("broadcast|1to16", loop)
    ]
    assert {len(re.findall(r"vfmadd\w+ps.*zmm", loop)) for loop in dots} >= set(range(6, 27, 2))
    assert not any(re.search(r"zmm\d+, -?\d*\(%r[sb]p\)", loop) for loop in dots)


@pytest.mark.parametrize("variant", ["AVX2", "NEON"])
def test_narrower_vectors_give_the_same_results(variant, python):
    from kvdemo.kernels import simd

    if getattr(simd, variant) == simd.REGISTERS:
        pytest.skip("these are this processor's own vectors, with which those tests run anyway")
    files = HERE / "test_kernels.py", HERE / "test_prefill.py"
    assert "skipped" not in python(variant, "-m", "pytest", "-q", *files, "-k", "of_any_shape")
