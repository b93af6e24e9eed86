"""Matrix products that convert the weight a tile at a time, so that no second copy of it exists.

Without native instructions, torch's 16-bit products run at a fraction of float32's speed, and their
backward pass can be hundreds of times slower.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

TILE_ELEMENTS = 1 << 22


@functools.cache
def is_native(dtype: torch.dtype) -> bool:
    """Whether this processor has instructions that multiply matrices of `dtype`."""
    instructions = {
        torch.bfloat16: ("avx512_bf16", "amx_bf16", "bf16"),
        torch.float16: ("amx_fp16",),
    }
    capabilities = torch.cpu.get_capabilities()
    return dtype not in instructions or any(map(capabilities.get, instructions[dtype]))


def result_dtype(x: Tensor) -> torch.dtype:
    device = x.device.type
    is_cast = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if is_cast else x.dtype


def working_dtype(x: Tensor) -> torch.dtype:
    """The type in which products with `x` are fastest, at no less than the precision asked for."""
    dtype = result_dtype(x)
    return torch.float32 if x.is_cpu and not is_native(dtype) else dtype


def tiles(weight: Tensor, dtype: torch.dtype) -> Iterator[tuple[slice, Tensor]]:
    """Yields runs of rows as `dtype`. Each is valid until the next."""
    count, width = weight.shape
    step = max(1, min(count, 4096, TILE_ELEMENTS // width))
    needs_copy = weight.dtype != dtype or type(weight) not in (Tensor, torch.nn.Parameter)
    buffer = torch.empty(step if needs_copy else 0, width, dtype=dtype, device=weight.device)
    for start in range(0, count, step):
        rows = slice(start, min(start + step, count))
        yield rows, buffer[: rows.stop - start].copy_(weight[rows]) if needs_copy else weight[rows]


def tiled_product(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight.T` for a 2D `x`, in the type of `x`."""
    out = x.new_empty(len(x), len(weight))
    for rows, tile in tiles(weight, x.dtype):
        torch.mm(x, tile.T, out=out[:, rows])
    return out


class TiledLinear(torch.autograd.Function):
    """`F.linear(x, weight)`, with `product` as its forward pass."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, product: Callable[[Tensor, Tensor], Tensor]
    ) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None, weight)
        ctx.dtype, dtype = working_dtype(x), result_dtype(x)
        with torch.autocast(x.device.type, enabled=False):
            out = product(x.reshape(-1, x.shape[-1]).to(ctx.dtype), weight)
        # Detached, because autograd forbids changing a function's output in place if it is a view.
        return out.to(dtype).view(*x.shape[:-1], len(weight)).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        x, weight = ctx.saved_tensors
        shape, grad = grad.shape[:-1], grad.reshape(-1, len(weight))
        grad_x = grad_weight = None
        with torch.autocast(grad.device.type, enabled=False):
            if ctx.needs_input_grad[0]:
                grad_x = grad.new_zeros(len(grad), weight.shape[1], dtype=ctx.dtype)
                is_differentiated = torch.is_grad_enabled()  # then tiles may not share a buffer
                whole = [(slice(None), weight.to(ctx.dtype))] if is_differentiated else None
                for rows, tile in whole or tiles(weight, ctx.dtype):
                    grad_x.addmm_(grad[:, rows].to(ctx.dtype), tile)
                grad_x = grad_x.view(*shape, -1)
            if ctx.needs_input_grad[1]:
                x = x.reshape(len(grad), -1).to(ctx.dtype)
                grad_weight = torch.empty_like(weight)
                for rows, _ in tiles(weight, weight.dtype):
                    grad_weight[rows] = grad[:, rows].to(ctx.dtype).T @ x
        return grad_x, grad_weight, None
