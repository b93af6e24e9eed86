"""The matrices of the published `-4bits` releases: bitsandbytes' codes in another layout."""

import math
from collections.abc import Callable
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from ..model.quantized import FORMATS, GROUP, NF4_VALUES, stored_shape
from .rounding import ROWS_AT_ONCE, interleave

BLOCK = FORMATS["nf4"][0]


class QuantState:
    """Stands in for the object that replaced the state's list in bitsandbytes 0.41.2."""

    def as_list(self) -> list:
        state, nested = vars(self), None
        if (outer := state.get("state2")) is not None:
            nested = [state["offset"], [outer.absmax, outer.code, outer.blocksize]]
        names = ("absmax", "shape", "dtype", "blocksize")
        return [*(state[name] for name in names), nested, state["quant_type"], state["code"]]


class Nf4Matrix(NamedTuple):
    read_packed: Callable[[], Tensor]
    """Gives two codes a byte, the first in the high bits."""
    scales: Tensor
    nested: list | None
    shape: torch.Size
    block_size: int
    table: Tensor

    @classmethod
    def of(cls, read_packed: Callable[[], Tensor], state: object) -> Self:
        state = state.as_list() if isinstance(state, QuantState) else state
        if not isinstance(state, list) or (len(state) < 7 and state[5:] != ["nf4"]):
            raise ValueError("The 4-bit weights have a quant_state of an unknown layout.")
        # bitsandbytes 0.39 did not store the table.
        scales, shape, _, block_size, nested, _, table, *_ = *state, torch.tensor(NF4_VALUES)
        return cls(read_packed, scales, nested, torch.Size(shape), block_size, table.float())

    @property
    def fits_blocks(self) -> bool:
        """Whether this package's NF4 format can hold it."""
        is_aligned = self.block_size == BLOCK and self.shape[1] % BLOCK == 0
        return is_aligned and self.table.equal(torch.tensor(NF4_VALUES))

    def block_scales(self) -> Tensor:
        if self.nested is None:
            return self.scales.float()
        # The scales are themselves codes, in blocks of their own.
        offset, (outer, codebook, outer_size, *_) = self.nested
        outer = outer.repeat_interleave(outer_size)[: len(self.scales)]
        return (codebook[self.scales.int()] * outer + offset).float()

    def decoded(self, dtype: torch.dtype) -> Tensor:
        codes = unpacked(self.read_packed()).flatten()
        blocks = F.pad(codes, (0, -len(codes) % self.block_size)).view(-1, self.block_size)
        values = self.table[blocks.int()].mul_(self.block_scales()[:, None])
        return values.flatten()[: math.prod(self.shape)].view(self.shape).to(dtype)

    def blocks(self) -> Tensor:
        """The same codes and scales, in this package's order."""
        out = torch.empty(stored_shape(self.shape, "nf4"), dtype=torch.uint8, device="cpu")
        sources = (x.view(self.shape[0], -1) for x in (self.read_packed(), self.block_scales()))
        # In pieces, because large temporaries would leave gaps between the weights in the heap.
        pieces = (*(x.split(ROWS_AT_ONCE) for x in sources), out.split(ROWS_AT_ONCE // GROUP))
        for packed, scales, target in zip(*pieces, strict=True):
            halves = unpacked(packed).view(len(packed), -1, 2, 16)
            codes = (halves[:, :, 0] | halves[:, :, 1] << 4).flatten(1)
            scales, codes = (F.pad(x, (0, 0, 0, -len(x) % GROUP)) for x in (scales, codes))
            target.copy_(interleave(scales, codes.unflatten(1, (-1, BLOCK // 2))))
        return out


def unpacked(packed: Tensor) -> Tensor:
    return torch.stack((packed >> 4, packed & 15), dim=-1)
