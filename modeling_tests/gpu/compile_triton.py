"""Compiles the Triton kernel for two GPUs, which needs neither. Prints each one's PTX target."""

import itertools
import re

import triton
from triton.backends.compiler import GPUTarget

from baichuan_hf.gpu.triton_kernels import multiply

for capability, bits, kind in itertools.product((80, 90), (8, 4), ("*bf16", "*fp16")):
    constants = {"COUNT": 128, "BITS": bits}
    signature = {"out": kind, "x": kind, "words": "*i32", "headers": "*i16"}
    signature |= {"outputs": "i32", "width": "i32"} | dict.fromkeys(constants, "constexpr")
    source = triton.compiler.ASTSource(multiply, signature, constants)
    kernel = triton.compile(source, GPUTarget("cuda", capability, 32))
    assert kernel.asm["cubin"]
    print(re.search(r"\.target (\w+)", kernel.asm["ptx"])[1])
