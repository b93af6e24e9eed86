"""The choice between a plain operation and a kernel. `BAICHUAN_FAST=0` always chooses plain.

The model calls plain torch and holds plain `nn.Linear` layers, which is what PEFT and the
quantizers expect. On a CPU its layers run under a torch function mode that swaps operations, so the
layers inside an adapter get the same speed.
"""

import functools
import itertools
import math
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from contextvars import ContextVar
from types import ModuleType
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..internals import torch_api
from ..model.attention import AttentionMetadata, attention
from ..model.ops import gated_silu, normalized_linear, overridable, row_norms
from ..model.quantized import Blocks, quantized_linear
from .tiled import (
    Matrix,
    TiledLinear,
    has_instructions,
    is_native,
    result_dtype,
    tiled_product,
    working_dtype,
)

FLOATS = (torch.float32, torch.bfloat16, torch.float16)
FEW_ROWS = 16
# Modules whose `forward` is known to do nothing but compute.
KNOWN_CODE = ("baichuan_hf.", "torch.nn.modules.", "peft.tuners.lora.layer", "peft.utils.other")
_is_swapping = ContextVar("is_swapping", default=False)


def is_enabled() -> bool:
    return os.environ.get("BAICHUAN_FAST") != "0"


def is_eager() -> bool:
    """Kernels read memory directly, which nothing that traces or transforms tensors can follow."""
    return not torch.compiler.is_compiling() and is_enabled() and not torch_api.is_transformed()


def can_use_cpu_kernels(x: Tensor) -> bool:
    return is_eager() and x.is_cpu


@functools.cache
def kernels() -> ModuleType | None:
    """The module `tape`, or None without Numba."""
    try:
        from . import tape
    except ImportError:
        return None
    return tape


class Swap(TorchFunctionMode):
    """Calls another function in place of each one in `swaps`."""

    def __init__(self, swaps: dict[Callable, Callable]) -> None:
        super().__init__()
        self.swaps = swaps

    def __enter__(self) -> Self:
        self.before = _is_swapping.set(True)
        return super().__enter__()

    def __exit__(self, *error: object) -> None:
        _is_swapping.reset(self.before)
        super().__exit__(*error)

    def __torch_function__(
        self, func: Callable, types: tuple, args: tuple = (), kwargs: dict | None = None
    ) -> object:
        return func(*args, **kwargs) if kwargs else self.swaps.get(func, func)(*args)


def swapping(swaps: dict[Callable, Callable]) -> AbstractContextManager:
    """A `Swap`, unless one is open already."""
    return nullcontext() if _is_swapping.get() else Swap(swaps)


def cpu_fast_path(x: Tensor) -> AbstractContextManager:
    """In this context, operations on `x` and its like take their fastest form."""
    return swapping(CPU_SWAPS) if can_use_cpu_kernels(x) else nullcontext()


def is_untouched(module: nn.Module) -> bool:
    """Whether calling `module` would run known code, and nothing else."""
    tables = (*torch_api.hook_tables(module), *torch_api.global_hook_tables())
    hooks = [hook for table in tables for hook in table.values()]
    # Transformers leaves its idle recorders of hidden states in place after their first use.
    return (
        all(getattr(hook, "__name__", "") == "output_capturing_hook" for hook in hooks)
        and "forward" not in vars(module)
        and type(module).forward.__module__.startswith(KNOWN_CODE)
        and not vars(module).get("lora_variant")
        and not torch_api.is_compiled(module)
    )


def is_ordinary(*tensors: Tensor) -> bool:
    return all(
        type(x) in (Tensor, nn.Parameter) and x.is_cpu and x.dtype in FLOATS and x.numel()
        for x in tensors
    )


def needs_grad(*tensors: Tensor) -> bool:
    return torch.is_grad_enabled() and any(x.requires_grad for x in tensors)


def most_kernel_rows(dtype: torch.dtype | None) -> float:
    """Above this row count, torch multiplies matrices of `dtype` faster. None means quantized."""
    if (tape := kernels()) is None or dtype is None:
        return math.inf if tape else 0
    has_amx = dtype != torch.float32 and is_native(dtype) and has_instructions("amx_bf16")
    return FEW_ROWS if has_amx or tape.HOST.lanes == 4 else math.inf


def kernel_product(x: Tensor, weight: Matrix, normalize: bool = False) -> Tensor:
    """In float32."""
    tape, x = kernels().Tape(x.numel() // x.shape[-1]), x.contiguous()  # type: ignore[union-attr]
    if isinstance(weight, Blocks):
        out = tape.quantized_linear(x, weight)
    else:
        out = tape.linear(x, weight, normalize)
    tape.run()
    return out


def is_supported_matmul(x: Tensor, weight: Tensor) -> bool:
    """Anything else goes to torch, which knows how to compute it or how to complain."""
    agree = x.dtype == weight.dtype or torch.is_autocast_enabled("cpu")
    fit = weight.ndim == 2 and x.shape[-1:] == weight.shape[1:]
    return is_ordinary(x, weight) and agree and fit


def kernel_wins(x: Tensor, weight: Tensor) -> bool:
    dtype, rows = result_dtype(x), x.numel() // x.shape[-1]
    # Where the same bits in any batch are not needed, many float32 rows go to torch's BLAS.
    is_for_blas = dtype != weight.dtype or (dtype == torch.float32 and needs_grad(x, weight))
    limit = FEW_ROWS if is_for_blas and is_native(dtype) else math.inf
    return weight.is_contiguous() and rows <= min(limit, most_kernel_rows(dtype))


def fast_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if bias is not None or not is_supported_matmul(x, weight):
        return F.linear(x, weight, bias)
    if not kernel_wins(x, weight):
        is_fast = is_native(result_dtype(x))
        return F.linear(x, weight) if is_fast else TiledLinear.apply(x, weight, tiled_product)
    if needs_grad(x, weight):
        return TiledLinear.apply(x, weight, kernel_product)
    return kernel_product(x, weight).to(result_dtype(x))


@overridable
def fast_quantized_linear(x: Tensor, blocks: Blocks) -> Tensor:
    is_supported = can_use_cpu_kernels(x) and is_ordinary(x) and x.shape[-1] == blocks.shape[1]
    if is_supported and blocks.data.is_cpu and blocks.data.is_contiguous() and kernels():
        return TiledLinear.apply(x, blocks, kernel_product)
    return quantized_linear(x, blocks)


def fast_normalized_linear(x: Tensor, weight: Tensor) -> Tensor:
    if not is_supported_matmul(x, weight):
        return normalized_linear(x, weight)
    if kernel_wins(x, weight) and not needs_grad(x, weight):
        return kernel_product(x, weight, normalize=True).to(result_dtype(x))
    product = fast_linear(x, weight)
    return product / row_norms(weight).to(product.dtype)


def fast_gated_silu(gate: Tensor, up: Tensor) -> Tensor:
    """Torch's SiLU rounds an element differently depending on where it lies in the tensor."""
    if (module := kernels()) and is_ordinary(gate, up) and not needs_grad(gate, up):
        with suppress(NotImplementedError):
            out = (tape := module.Tape(gate.numel() // gate.shape[-1])).gated_silu(gate, up)
            tape.run()
            return out
    return gated_silu(gate, up)


def fast_attention(
    query: Tensor, key: Tensor, value: Tensor, metadata: AttentionMetadata
) -> Tensor:
    if not is_ordinary(query, key, value):
        return attention(query, key, value, metadata)
    dtype, offset, tokens = result_dtype(query), int(metadata.offset), query.shape[2]

    def plain() -> Tensor:
        q, k, v = (x.to(working_dtype(query)) for x in (query, key, value))
        with torch.autocast("cpu", enabled=False):
            return attention(q, k, v, metadata).to(dtype)

    is_supported = (
        metadata.mask is None and len(key) == len(query) and offset + tokens <= key.shape[2]
    )
    if not is_supported or needs_grad(query, key, value) or tokens > most_kernel_rows(dtype):
        return plain()
    is_token = None if metadata.is_token is None else metadata.is_token[:, offset : offset + tokens]
    try:
        out = kernel_attention(query, key, value, metadata).to(dtype)
    except NotImplementedError:
        return plain()
    if is_token is None or is_token.all():
        return out
    return torch.where(is_token[..., None, None], out, plain())


def kernel_attention(
    query: Tensor, key: Tensor, value: Tensor, metadata: AttentionMetadata
) -> Tensor:
    """Leaves the results of padding undefined."""
    (batch, heads, tokens, head_dim), module = query.shape, kernels()
    assert module is not None
    if key.stride() != value.stride() or key.stride()[2:] != (head_dim, 1):
        key, value = key.contiguous(), value.contiguous()
    rows = query.transpose(1, 2).float().contiguous().view(1, -1, heads, head_dim).transpose(1, 2)
    tape = module.Tape(batch * tokens)
    out = tape.attention(rows, key, value, metadata.slopes)
    if runs := list(runs_of(metadata, batch, tokens, key.stride(0) // head_dim)):
        tape.run([module.Run(*run) for run in runs])
    return out.view(batch, tokens, heads, head_dim)


def runs_of(
    metadata: AttentionMetadata, batch: int, tokens: int, row_step: int
) -> Iterator[tuple[int, int, np.ndarray]]:
    """Each unbroken run of queries from one example: its first row, its length, its keys' slots."""
    offset = int(metadata.offset)
    examples = np.zeros((batch, offset + tokens), np.int64)
    if metadata.examples is not None:
        examples += metadata.examples.numpy()
    if metadata.is_token is not None:
        examples = np.where(metadata.is_token[:, : offset + tokens].numpy(), examples, -1)
    for row, labels in enumerate(examples):
        edges = np.flatnonzero(np.diff(labels[offset:])) + 1
        for start, stop in itertools.pairwise([0, *edges.tolist(), tokens]):
            if (label := labels[offset + start]) >= 0:
                slots = np.flatnonzero(labels[: offset + stop] == label) + row * row_step
                yield row * tokens + start, stop - start, slots


CPU_SWAPS: dict[Callable, Callable] = {
    F.linear: fast_linear,
    normalized_linear: fast_normalized_linear,
    gated_silu: fast_gated_silu,
    attention: fast_attention,
}
