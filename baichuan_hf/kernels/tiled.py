"""Matrix products that convert the weight a tile at a time, so that no second copy of it exists.

Without native instructions, torch's 16-bit products run at a fraction of float32's speed, and their
backward pass can be hundreds of times slower.
"""

import functools
from collections.abc import Callable, Iterator
from typing import TypeAlias

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from ..model.quantized import Blocks

TILE_ELEMENTS = 1 << 22
Matrix: TypeAlias = Tensor | Blocks


@functools.cache
def has_instructions(*names: str) -> bool:
    return any(map(torch.cpu.get_capabilities().get, names))


def is_native(dtype: torch.dtype) -> bool:
    """Whether torch has instructions on this processor that multiply matrices of `dtype`."""
    if dtype == torch.bfloat16:
        return has_instructions("avx512_bf16", "amx_bf16", "bf16")
    return dtype != torch.float16 or has_instructions("amx_fp16")


def result_dtype(x: Tensor) -> torch.dtype:
    device = x.device.type
    is_cast = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if is_cast else x.dtype


def working_dtype(x: Tensor) -> torch.dtype:
    """The type in which products with `x` are fastest, at no less than the precision asked for."""
    dtype = result_dtype(x)
    return torch.float32 if x.is_cpu and not is_native(dtype) else dtype


def rows_of(weight: Matrix, rows: Tensor | slice) -> Tensor:
    return weight(rows) if isinstance(weight, Blocks) else weight[rows]


def tiles(weight: Matrix, dtype: torch.dtype) -> Iterator[tuple[slice, Tensor]]:
    """Yields runs of rows as `dtype`. Each is valid until the next."""
    count, width = weight.shape
    step, buffer = max(8, min(4096, TILE_ELEMENTS // width // 8 * 8)), None
    for start in range(0, count, step):
        rows = slice(start, min(start + step, count))
        tile = rows_of(weight, rows)
        if tile.dtype != dtype:
            buffer = torch.empty_like(tile, dtype=dtype) if buffer is None else buffer
            tile = buffer[: len(tile)].copy_(tile)
        yield rows, tile


def tiled_product(x: Tensor, weight: Matrix) -> Tensor:
    """`x @ weight.T` for a 2D `x`, in the type of `x`."""
    out = x.new_empty(len(x), weight.shape[0])
    for rows, tile in tiles(weight, x.dtype):
        torch.mm(x, tile.T, out=out[:, rows])
    return out


class Context(FunctionCtx):
    """What an autograd function keeps between its two passes."""

    saved_tensors: tuple[Tensor, ...]
    needs_input_grad: tuple[bool, ...]
    blocks: Blocks | None
    dtype: torch.dtype
    normalize: bool


def save(ctx: Context, weight: Matrix, *tensors: Tensor | None) -> None:
    ctx.blocks = weight if isinstance(weight, Blocks) else None
    ctx.save_for_backward(None if ctx.blocks else weight, *tensors)  # type: ignore[arg-type]


def saved(ctx: Context) -> tuple[Matrix, list[Tensor]]:
    weight, *tensors = ctx.saved_tensors
    return ctx.blocks or weight, tensors


class TiledLinear(torch.autograd.Function):
    """`F.linear(x, weight)`, with `product` as its forward pass."""

    @staticmethod
    def forward(
        ctx: Context, x: Tensor, weight: Matrix, product: Callable[[Tensor, Matrix], Tensor]
    ) -> Tensor:
        save(ctx, weight, x if isinstance(weight, Tensor) and weight.requires_grad else None)
        ctx.dtype, dtype = working_dtype(x), result_dtype(x)
        with torch.autocast(x.device.type, enabled=False):
            out = product(x.reshape(-1, x.shape[-1]).to(ctx.dtype), weight)
        # Detached, because autograd forbids changing a function's output in place if it is a view.
        return out.to(dtype).view(*x.shape[:-1], weight.shape[0]).detach()

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        weight, (x,) = saved(ctx)
        shape, grad = grad.shape[:-1], grad.reshape(-1, weight.shape[0])
        grad_x = grad_weight = None
        with torch.autocast(grad.device.type, enabled=False):
            if ctx.needs_input_grad[0]:
                grad_x = input_gradient(grad, weight, ctx.dtype).view(*shape, -1)
            if ctx.needs_input_grad[1] and isinstance(weight, Tensor):
                x = x.reshape(len(grad), -1).to(ctx.dtype)
                grad_weight = torch.empty_like(weight)
                for rows, _ in tiles(weight, weight.dtype):
                    grad_weight[rows] = grad[:, rows].to(ctx.dtype).T @ x
        return grad_x, grad_weight, None


def input_gradient(grad: Tensor, weight: Matrix, dtype: torch.dtype) -> Tensor:
    # A gradient that is itself differentiated needs tiles that do not share a buffer.
    if torch.is_grad_enabled() or (isinstance(weight, Tensor) and weight.dtype == dtype):
        return grad.to(dtype) @ rows_of(weight, slice(None)).to(dtype)
    total = grad.new_zeros(len(grad), weight.shape[1], dtype=torch.float32)
    for rows, tile in tiles(weight, dtype):
        if dtype == total.dtype:
            total.addmm_(grad[:, rows].to(dtype), tile)
        else:
            total += grad[:, rows].to(dtype) @ tile
    return total
