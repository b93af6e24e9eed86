"""The real instructions: run where this machine has them, and otherwise compiled and inspected."""

import os
import platform
import re
from pathlib import Path

import pytest

from baichuan_hf.kernels.vectors import FEATURES

from ..helpers import ROOT, run_python

AVX2 = "avx,avx2,fma,f16c,bmi,bmi2,sse4.2"
AVX512 = f"{AVX2},avx512f,avx512bw,avx512vl,avx512dq"
TARGETS = {
    "x86-64": "",
    "haswell": AVX2,
    "alderlake": f"{AVX2},avxvnni",
    "skylake-avx512": AVX512,
    "cascadelake": f"{AVX512},avx512vnni",
    "znver4": f"{AVX512},avx512vnni,avx512bf16",
}
SPILL = re.compile(r"%[xyz]mm\d+, -?\d*\(%r[sb]p\)")  # a vector stored on the stack
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(platform.machine() != "x86_64", reason="the targets are x86's"),
]


def compiling_for(name, **more):
    features = ",".join(f"+{feature}" for feature in TARGETS[name].split(",") if feature)
    return os.environ | {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features} | more


def innermost_loops(assembly):
    """The blocks that end in a jump to their own label."""
    blocks = re.findall(r"^(\.LBB\w+):\n((?:\t.*\n)+)", assembly, re.MULTILINE)
    return [body.partition(f"\t{label}\n")[0] for label, body in blocks if f"\t{label}\n" in body]


@pytest.mark.parametrize("name", ["x86-64", "haswell", "alderlake", "skylake-avx512"])
def test_the_kernels_pass_on_a_narrower_processor(name):
    if not set(TARGETS[name].split(",")) - {""} <= FEATURES:
        pytest.skip("this processor lacks those instructions")
    files = [Path(__file__).with_name(f"test_{x}.py") for x in ("products", "attention", "rows")]
    run_python("-m", "pytest", "-q", *files, env=compiling_for(name), cwd=ROOT)


@pytest.mark.parametrize(
    ("name", "kind", "instruction"),
    [
        ("znver4", "bfloat16", "vdpbf16ps"),
        ("znver4", "float16", "vfmadd"),
        ("cascadelake", "8", "vpdpbusd"),
        ("cascadelake", "4", "vpdpbusd"),
        ("cascadelake", "nf4", "vpdpbusd"),
        ("alderlake", "8", "vpdpbusd"),
        ("alderlake", "4", "vpdpbusd"),
        ("haswell", "bfloat16", "vfmadd"),
        ("haswell", "4", "vpmaddubsw"),
    ],
)
def test_inner_loops_keep_their_vectors_in_registers(name, kind, instruction, tmp_path):
    env = compiling_for(name, NUMBA_CACHE_DIR=str(tmp_path))
    assembly = run_python("-m", "modeling_tests.kernels.assembly", kind, env=env, cwd=ROOT)
    loops = [loop for loop in innermost_loops(assembly) if loop.count(instruction) >= 4]
    assert loops
    assert not [line for loop in loops for line in loop.splitlines() if SPILL.search(line)]
