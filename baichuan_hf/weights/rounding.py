"""How a matrix is rounded to 8 or 4 bits."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..kernels.dispatch import kernels
from ..model.config import BaichuanConfig
from ..model.ops import unit_rows
from ..model.quantized import GROUP, ZERO_MASK, Bits, scale_and_zero, stored_shape
from .importance import ROWS_AT_ONCE, Importance, Reader

BLOCK = 32
LARGEST = 30_000  # keeps every scale within float16
# Every scale that a 4-bit header can hold, in order.
SCALES = (
    torch.arange(0, 0x7C00, ZERO_MASK + 1, dtype=torch.int16, device="cpu")
    .view(torch.float16)
    .float()
)


def interleave(headers: Tensor, codes: Tensor) -> Tensor:
    """The inverse of `Blocks.separate`."""
    headers = headers.unflatten(0, (-1, GROUP)).mT.contiguous().view(torch.uint8)
    words = codes.contiguous().view(torch.int32).unflatten(0, (-1, GROUP)).permute(0, 2, 3, 1)
    return torch.cat((headers, words.contiguous().view(torch.uint8).flatten(2)), dim=-1)


class Rounder:
    """Quantizes the matrices of one model. `read` gives its tensors by name."""

    def __init__(self, read: Reader, config: BaichuanConfig) -> None:
        self.read, self.config, self.importance = read, config, Importance(read, config)

    def __call__(self, name: str, bits: Bits) -> Tensor:
        """The stored form, on the CPU, of the module `name`'s weight."""
        if bits == "nf4":
            raise ValueError("bits must be 8 or 4. Only the published -4bits files load as NF4.")
        costs = self.importance(name) if bits == 4 else None
        matrix = self.read(f"{name}.weight").detach()
        out = torch.empty(stored_shape(matrix.shape, bits), dtype=torch.uint8, device="cpu")
        padding = -matrix.shape[1] % BLOCK
        costs = torch.ones(matrix.shape[1], dtype=torch.float32) if costs is None else costs
        costs = F.pad(costs, (0, padding))
        for rows, target in zip(
            matrix.split(ROWS_AT_ONCE), out.split(ROWS_AT_ONCE // GROUP), strict=True
        ):
            rows = rows.to("cpu", torch.float32)
            rows = unit_rows(rows) if name == "lm_head" and self.config.normalize_head else rows
            x = F.pad(rows, (0, padding, 0, -len(rows) % GROUP)).contiguous()
            x = x.unflatten(1, (-1, BLOCK))
            low, high = x.amin(-1).clamp_max(0), x.amax(-1).clamp_min(0)
            if not (low.min() > -LARGEST and high.max() < LARGEST):
                raise ValueError(f"{name}.weight holds NaN, infinity or a value beyond ±{LARGEST}.")
            rounded = (
                to_8_bits(x, high.maximum(-low)) if bits == 8 else to_4_bits(x, low, high, costs)
            )
            target.copy_(interleave(*rounded))
        return out


def to_8_bits(x: Tensor, largest: Tensor) -> tuple[Tensor, Tensor]:
    scale = (largest / 127).half().clamp_min(2**-24)
    codes = (x / scale[..., None]).round_().clamp_(-127, 127)
    return scale.view(torch.int16), codes.to(torch.int8).view(torch.uint8)


def to_4_bits(x: Tensor, low: Tensor, high: Tensor, costs: Tensor) -> tuple[Tensor, Tensor]:
    if (module := kernels()) is None:
        raise ImportError("Quantizing to 4 bits needs Numba: pip install numba")
    headers = torch.searchsorted(SCALES, (high - low) / 15, out_int32=True)
    tape = module.Tape(len(x))
    tape.search_headers(headers, x, costs, (high + low) / 2, SCALES)
    tape.run()
    scale, zero = scale_and_zero(headers.short()[..., None])
    codes = (x / scale).add_(zero).round_().clamp_(0, 15).byte()
    return headers.short(), codes[..., :16] | codes[..., 16:] << 4
