"""The choice between a plain operation and a faster one. `BAICHUAN_FAST=0` always chooses plain.

The model calls plain torch and holds plain `nn.Linear` layers, which is what PEFT and the
quantizers expect. On a CPU its layers run under a torch function mode that swaps operations, so the
layers inside an adapter get the same speed.
"""

import functools
import math
import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack

from .attention import Scope, attention
from .blocks import QuantizedMatrix
from .jit import is_enabled
from .ops import normalized_linear, row_norms
from .products import TiledLinear, is_native, result_dtype, tiled_product, working_dtype

FLOATS = (torch.float32, torch.bfloat16, torch.float16)
FEW_ROWS = 16
SMALL_PRODUCT = 1 << 20  # multiplications that torch finishes in the time it takes to call a kernel


def fast_path(x: Tensor, outputs: float = math.inf) -> AbstractContextManager:
    """Operations in this context take their fastest form, for `x` and matrices of that height."""
    if is_open_to(x):
        return nullcontext() if is_small(x, outputs) else Swap(CPU_SWAPS)
    if is_gpu_path(x) and is_eager():
        from .gpu_operations import GPU_SWAPS

        return Swap(GPU_SWAPS)
    return nullcontext()


def is_small(x: Tensor, outputs: float) -> bool:
    """Never in training: torch's 16-bit backward pass is slow at any size."""
    return not torch.is_grad_enabled() and x.numel() * outputs < SMALL_PRODUCT


def is_open_to(x: Tensor) -> bool:
    return is_eager() and x.is_cpu and is_enabled() and not is_gpu_path(x)


def is_gpu_path(x: Tensor) -> bool:
    """It has never run on a GPU, so it must be asked for. Triton's interpreter can stand in."""
    has_gpu = x.is_cuda or os.environ.get("TRITON_INTERPRET") == "1"
    return has_gpu and os.environ.get("BAICHUAN_FAST") == "gpu"


def is_eager() -> bool:
    """Kernels read memory directly, which nothing that traces or transforms tensors can follow."""
    return not (
        torch.compiler.is_compiling()
        or torch.jit.is_tracing()
        or torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack()
        or torch.autograd.forward_ad._current_level >= 0
        or any(isinstance(mode, Swap) for mode in _get_current_function_mode_stack())
    )


@functools.cache
def tape_class() -> Any:
    """`Tape`, or None without Numba. It is imported at first use, as Numba is slow to import."""
    try:
        from .tape import Tape
    except ImportError:
        return None
    return Tape


def is_ordinary(*tensors: Tensor) -> bool:
    return all(
        type(x) in (Tensor, nn.Parameter) and x.is_cpu and x.dtype in FLOATS and x.numel()
        for x in tensors
    )


def is_untouched(module: nn.Module) -> bool:
    """Whether calling `module` would run this package's or torch's own code, and nothing else."""
    hooks = nn.modules.module
    watchers = (
        *module._forward_hooks.values(),
        *module._forward_pre_hooks.values(),
        *module._backward_hooks.values(),
        *module._backward_pre_hooks.values(),
        *hooks._global_forward_hooks.values(),
        *hooks._global_forward_pre_hooks.values(),
    )
    # Transformers leaves its idle recorders of hidden states in place after their first use.
    return (
        all(getattr(hook, "__name__", "") == "output_capturing_hook" for hook in watchers)
        and "forward" not in vars(module)
        and type(module).forward.__module__.startswith((f"{__package__}.", "torch.nn.modules."))
    )


def needs_grad(*tensors: Tensor) -> bool:
    return torch.is_grad_enabled() and any(x.requires_grad for x in tensors)


def most_kernel_rows(dtype: torch.dtype) -> float:
    """Few rows wait on memory, where the kernel wins. Past this many, a library's product may."""
    if tape_class() is None:
        return 0
    if dtype != torch.float32 and is_native(dtype):
        return FEW_ROWS // 2
    if not tape_class().suits_many_rows:
        return FEW_ROWS
    return 4 * FEW_ROWS if dtype == torch.float32 else math.inf


def kernel_takes(x: Tensor, weight: Tensor) -> bool:
    return weight.is_contiguous() and x.numel() // x.shape[-1] <= most_kernel_rows(result_dtype(x))


def kernel_product(x: Tensor, weight: Tensor, normalize: bool = False) -> Tensor:
    tape = tape_class()()
    out = tape.linear(x.float().contiguous(), weight, normalize)
    tape.run()
    return out


def fast_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    is_quantized = isinstance(weight, QuantizedMatrix) and weight.is_cpu and bias is None
    if is_quantized and tape_class() and is_ordinary(x) and x.shape[-1:] == weight.shape[1:]:
        return TiledLinear.apply(x, weight, kernel_product)
    if bias is not None or is_small(x, weight.shape[0]) or not are_factors(x, weight):
        return F.linear(x, weight, bias)
    uses_kernel = kernel_takes(x, weight)
    if uses_kernel and not needs_grad(x, weight):
        return kernel_product(x, weight).to(result_dtype(x))
    if is_native(result_dtype(x)):
        return F.linear(x, weight)
    return TiledLinear.apply(x, weight, kernel_product if uses_kernel else tiled_product)


def fast_normalized_linear(x: Tensor, weight: Tensor) -> Tensor:
    if not are_factors(x, weight):
        return normalized_linear(x, weight)
    if kernel_takes(x, weight) and not needs_grad(x, weight):
        return kernel_product(x, weight, normalize=True).to(result_dtype(x))
    product = fast_linear(x, weight)
    return product / row_norms(weight).to(product.dtype)


def are_factors(x: Tensor, weight: Tensor) -> bool:
    """Anything else goes to torch, which knows how to compute it or how to complain."""
    agree = x.dtype == weight.dtype or torch.is_autocast_enabled("cpu")
    return (
        is_ordinary(x, weight) and agree and weight.ndim == 2 and x.shape[-1:] == weight.shape[1:]
    )


def fast_attention(query: Tensor, key: Tensor, value: Tensor, scope: Scope) -> Tensor:
    if not is_ordinary(query, key, value):
        return attention(query, key, value, scope)
    dtype, tape = result_dtype(query), tape_class()
    is_decoding = query.shape[2] <= FEW_ROWS and not needs_grad(query, key, value)
    if is_decoding and tape and tape.covers_attention(query, key, value, scope):
        tape = tape(tokens=query.shape[2], offset=int(scope.offset))
        out = tape.attention(query.float().contiguous(), key, value, scope)
        tape.run()
        return out.to(dtype)
    query, key, value = (x.to(working_dtype(query)) for x in (query, key, value))
    with torch.autocast("cpu", enabled=False):
        return attention(query, key, value, scope).to(dtype)


CPU_SWAPS: dict[Callable, Callable] = {
    F.linear: fast_linear,
    normalized_linear: fast_normalized_linear,
    attention: fast_attention,
}


class Swap(TorchFunctionMode):
    """Calls another function in place of each one in `swaps`. No second one opens inside it."""

    def __init__(self, swaps: dict[Callable, Callable]) -> None:
        super().__init__()
        self.swaps = swaps

    def __torch_function__(
        self, func: Callable, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return func(*args, **kwargs) if kwargs else self.swaps.get(func, func)(*args)
