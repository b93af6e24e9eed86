"""How weights are rounded: how many bits each matrix gets, and which errors matter most."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .blocks import BLOCK, GROUP, ZERO_MASK, interleave, scale_and_zero, stored_shape
from .fast_path import tape_class
from .ops import unit_rows

Reader = Callable[[str], Tensor]
ROWS_AT_ONCE = 512
LARGEST = 30_000  # keeps every scale within float16
# Every scale that a 4-bit header can hold, in order.
SCALES = (
    torch.arange(0, 0x7C00, ZERO_MASK + 1, dtype=torch.int16, device="cpu")
    .view(torch.float16)
    .float()
)


def is_sensitive(name: str, layers: int) -> bool:
    """Whether a matrix of a 4-bit model keeps 8 bits: the head and the outermost layers do."""
    outermost = (0, layers - 1, 1)[: layers // 8]
    return name == "lm_head" or any(f"layers.{index}." in name for index in outermost)


def importance(name: str, read: Reader, config: Any) -> Tensor | None:
    """Each input's expected square, as far as the weights alone tell. No data is needed."""
    layer, _, part = name.partition(".mlp." if ".mlp." in name else ".self_attn.")

    def gain(norm: str) -> Tensor:
        return read(f"{layer}.{norm}_layernorm.weight").float().square()

    def output_power(matrix: str, norm: str) -> Tensor:
        rows, inputs = read(f"{layer}.{matrix}.weight").split(ROWS_AT_ONCE), gain(norm)
        return torch.cat([part.float().square() @ inputs for part in rows]).cpu()

    if part in ("W_pack", "gate_proj", "up_proj"):
        return gain("input" if part == "W_pack" else "post_attention").cpu()
    if part == "down_proj":
        gate, up = (output_power(f"mlp.{x}_proj", "post_attention") for x in ("gate", "up"))
        return gate * up
    if part == "o_proj":
        values = output_power("self_attn.W_pack", "input").view(-1, config.head_dim)
        group = config.num_attention_heads // config.num_key_value_heads
        return values[-config.num_key_value_heads :].repeat_interleave(group, dim=0).flatten()
    return None


def quantize_matrix(name: str, read: Reader, config: Any, bits: int) -> Tensor:
    """The stored form, on the CPU, of the module `name`'s weight."""
    if bits == 4 and tape_class() is None:
        raise ImportError("Quantizing to 4 bits needs Numba: pip install numba")
    weights = importance(name, read, config) if bits == 4 else None
    matrix = read(f"{name}.weight").detach()
    out = torch.empty(stored_shape(matrix.shape, bits), dtype=torch.uint8, device="cpu")
    padding = -matrix.shape[1] % BLOCK
    weights = torch.ones(matrix.shape[1], dtype=torch.float32) if weights is None else weights
    weights = F.pad((weights / weights.mean()).nan_to_num(1).clamp_min(1e-4), (0, padding))
    for rows, target in zip(
        matrix.split(ROWS_AT_ONCE), out.split(ROWS_AT_ONCE // GROUP), strict=True
    ):
        rows = rows.to("cpu", torch.float32)
        rows = unit_rows(rows) if name == "lm_head" and config.normalize_head else rows
        x = F.pad(rows, (0, padding, 0, -len(rows) % GROUP)).contiguous().unflatten(1, (-1, BLOCK))
        low, high = x.amin(-1).clamp_max(0), x.amax(-1).clamp_min(0)
        if not (low.min() > -LARGEST and high.max() < LARGEST):
            raise ValueError(f"{name}.weight holds NaN, infinity or a value beyond ±{LARGEST}.")
        rounded = (
            to_8_bits(x, high.maximum(-low)) if bits == 8 else to_4_bits(x, low, high, weights)
        )
        target.copy_(interleave(*rounded))
    return out


def to_8_bits(x: Tensor, largest: Tensor) -> tuple[Tensor, Tensor]:
    scale = (largest / 127).half().clamp_min(2**-24)
    codes = (x / scale[..., None]).round_().clamp_(-127, 127)
    return scale.view(torch.int16), codes.to(torch.int8).view(torch.uint8)


def to_4_bits(x: Tensor, low: Tensor, high: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    headers = torch.searchsorted(SCALES, (high - low) / 15, out_int32=True)
    tape = tape_class()()
    tape.search_headers(headers, x, weights, (high + low) / 2, SCALES)
    tape.run()
    scale, zero = scale_and_zero(headers.short()[..., None])
    codes = (x / scale).add_(zero).round_().clamp_(0, 15).byte()
    return headers.short(), codes[..., :16] | codes[..., 16:] << 4
