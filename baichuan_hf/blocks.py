"""The storage format of quantized matrices, and a tensor that reads like the matrix it stores.

A matrix is bytes of shape `[rows / 8, columns / 32, 16 + 32 * bits]`, padded with zeros. Each entry
holds a block of 32 weights from each of 8 rows: first a 16-bit header for each row, then the codes,
four bytes from each row in turn. So one vector instruction serves eight rows.

8 bits: the header is a float16 scale, and a weight is `scale * code`. This is GGUF's Q8_0.
4 bits: the header's low six bits are a zero point in quarters, and the rest is a float16 scale. A
weight is `scale * (code - zero)`; a byte holds weights i and i + 16. This fits GGUF's Q4_1 exactly.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map_only

from .products import TiledLinear, tiled_product

GROUP, BLOCK, HEADER_BYTES, ZERO_MASK = 8, 32, 16, 63
aten = torch.ops.aten


def stored_shape(shape: tuple[int, ...], bits: int) -> tuple[int, int, int]:
    rows, columns = shape
    return -(-rows // GROUP), -(-columns // BLOCK), HEADER_BYTES + BLOCK * bits


def bits_of(blocks: Tensor) -> int:
    return (blocks.shape[-1] - HEADER_BYTES) // BLOCK


def interleave(headers: Tensor, codes: Tensor) -> Tensor:
    """From int16 `[rows, blocks]` and bytes `[rows, blocks, 4 * bits]` to the stored form."""
    headers = headers.unflatten(0, (-1, GROUP)).mT.contiguous().view(torch.uint8)
    words = codes.contiguous().view(torch.int32).unflatten(0, (-1, GROUP)).permute(0, 2, 3, 1)
    return torch.cat((headers, words.contiguous().view(torch.uint8).flatten(2)), dim=-1)


def separate(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """The inverse of `interleave`."""
    headers = blocks[..., :HEADER_BYTES].contiguous().view(torch.int16).mT.flatten(0, 1)
    words = blocks[..., HEADER_BYTES:].contiguous().view(torch.int32).unflatten(-1, (-1, GROUP))
    return headers, words.permute(0, 3, 1, 2).contiguous().view(torch.uint8).flatten(0, 1)


def scale_and_zero(headers: Tensor) -> tuple[Tensor, Tensor]:
    return (headers & ~ZERO_MASK).view(torch.float16).float(), (headers & ZERO_MASK).float() / 4


def decode(headers: Tensor, codes: Tensor) -> Tensor:
    """The float32 rows, padding included."""
    if codes.shape[-1] == BLOCK:
        return (
            codes.view(torch.int8).float().mul_(headers.view(torch.float16)[..., None]).flatten(1)
        )
    scale, zero = scale_and_zero(headers[..., None])
    return torch.cat((codes & 15, codes >> 4), dim=-1).float().sub_(zero).mul_(scale).flatten(1)


def pick_rows(blocks: Tensor, shape: torch.Size, ids: Tensor) -> Tensor:
    flat = ids.flatten()
    if not torch.compiler.is_compiling() and ((flat < 0) | (flat >= shape[0])).any():
        raise IndexError(f"A token id lies outside the vocabulary of {shape[0]} tokens.")
    own = flat % GROUP + GROUP * torch.arange(len(flat), device=flat.device)
    headers, codes = separate(blocks[flat // GROUP])
    return decode(headers[own], codes[own])[:, : shape[1]].reshape(*ids.shape, shape[1])


class QuantizedMatrix(Tensor):
    """Looks like the float matrix that `blocks` stores, but decodes only the rows in use."""

    blocks: Tensor

    def __new__(cls, blocks: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Any:
        matrix = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=blocks.device)
        matrix.blocks = blocks
        return matrix

    def rows(self, ids: Tensor | slice) -> Tensor:
        """In float32, which holds the stored values exactly."""
        if isinstance(ids, slice):
            start, stop, _ = ids.indices(len(self))
            groups = self.blocks[start // GROUP : -(-stop // GROUP)]
            return decode(*separate(groups))[start % GROUP :][: stop - start, : self.shape[1]]
        return pick_rows(self.blocks, self.shape, ids)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.linear and not kwargs and args[2:] in ((), (None,)):
            return TiledLinear.apply(*args[:2], tiled_product)
        if func is Tensor.__getitem__ and args[1] is Ellipsis:
            return args[0]
        if func is Tensor.__getitem__ and selects_rows(args[1]):
            return args[0].rows(args[1])
        if func == Tensor.data.__set__ or func is Tensor.__setitem__:  # type: ignore[attr-defined]
            raise RuntimeError(READ_ONLY)
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is aten.detach.default:
            return cls(args[0].blocks, args[0].shape, args[0].dtype)
        if func._schema.is_mutable and isinstance(args[0], cls):
            raise RuntimeError(READ_ONLY)
        args, kwargs = tree_map_only(
            cls, lambda m: m.rows(slice(None)).to(m.dtype), (args, kwargs or {})
        )
        return func(*args, **kwargs)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"QuantizedMatrix({list(self.shape)}, bits={bits_of(self.blocks)})"


READ_ONLY = (
    "Quantized weights cannot be changed. To merge an adapter, merge it into the unquantized model"
    " and quantize the result, as `baichuan-hf convert ADAPTER OUT --quantize BITS` does."
)


def selects_rows(index: Any) -> bool:
    if isinstance(index, slice):
        return index.step is None
    return isinstance(index, Tensor) and index.dtype == torch.long
