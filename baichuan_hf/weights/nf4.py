"""The matrices of the published `-4bits` releases: bitsandbytes' codes in another layout."""

import math
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from ..model.quantized import FORMATS, GROUP, NF4_VALUES
from .rounding import interleave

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
    packed: Tensor
    """Two codes a byte, the first in the high bits."""
    scales: Tensor
    nested: list | None
    shape: torch.Size
    block_size: int
    table: Tensor

    @classmethod
    def of(cls, packed: Tensor, state: object) -> Self:
        state = state.as_list() if isinstance(state, QuantState) else state
        if not isinstance(state, list) or (len(state) < 7 and state[5:] != ["nf4"]):
            raise ValueError("The 4-bit weights have a quant_state of an unknown layout.")
        # bitsandbytes 0.39 did not store the table.
        scales, shape, _, block_size, nested, _, table, *_ = *state, torch.tensor(NF4_VALUES)
        return cls(packed, scales, nested, torch.Size(shape), block_size, table.float())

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

    def codes(self) -> Tensor:
        return torch.stack((self.packed >> 4, self.packed & 15), dim=-1).flatten()

    def decoded(self, dtype: torch.dtype) -> Tensor:
        codes = self.codes()
        blocks = F.pad(codes, (0, -len(codes) % self.block_size)).view(-1, self.block_size)
        values = self.table[blocks.int()].mul_(self.block_scales()[:, None])
        return values.flatten()[: math.prod(self.shape)].view(self.shape).to(dtype)

    def blocks(self) -> Tensor:
        """The same codes and scales, in this package's order."""
        rows, padding = self.shape[0], (0, 0, 0, -self.shape[0] % GROUP)
        halves = self.codes().view(rows, -1, 2, 16)
        codes = F.pad((halves[:, :, 0] | halves[:, :, 1] << 4).flatten(1), padding)
        scales = F.pad(self.block_scales().view(rows, -1), padding)
        return interleave(scales, codes.unflatten(1, (-1, BLOCK // 2)))
