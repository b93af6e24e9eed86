"""Prints a product's assembly, without running it: python -m modeling_tests.kernels.assembly 4"""

import sys

import torch

from baichuan_hf.kernels import tape
from baichuan_hf.model.quantized import Blocks, stored_shape


def main(kind):
    kernels, compiled = [], tape.compiled
    tape.compiled = lambda *args: kernels.append(compiled(*args)) or kernels[-1]
    x, shape = torch.zeros(1, 4096), (8, 4096)
    if "float" in kind:
        tape.Tape(1).linear(x, torch.zeros(shape, dtype=getattr(torch, kind)))
    else:
        stored = stored_shape(shape, int(kind) if kind.isdigit() else kind)
        tape.Tape(1).quantized_linear(x, Blocks(torch.zeros(stored, dtype=torch.uint8), shape))
    print(kernels[-1]._library.get_asm_str())


if __name__ == "__main__":
    main(sys.argv[1])
