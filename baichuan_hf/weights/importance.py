"""How large each input of a matrix tends to be, as far as the weights alone tell."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..model.config import BaichuanConfig

ROWS_AT_ONCE = 128  # larger scratch tensors leave holes in the heap, between the finished matrices
Reader = Callable[[str], Tensor]


class Importance:
    """Estimates mean squares, each vector of them scaled to a mean of one. No data is needed."""

    def __init__(self, read: Reader, config: BaichuanConfig) -> None:
        self.read, self.config = read, config
        self.known_outputs: dict[str, Tensor] = {}

    def __call__(self, name: str) -> Tensor | None:
        """What an error costs on each input of the module `name`. None means the same on all."""
        if "layers." not in name:
            return None
        layers, index, block, matrix = name.rsplit(".", 3)
        if matrix in ("o_proj", "down_proj"):
            return self.inputs(name)
        # A few channels of the residual stream grow huge: those that every block writes most to.
        # What the blocks write there has one sign, so it adds up before it is squared.
        writers = [
            f"{layers}.{earlier}.{writer}"
            for earlier in range(int(index) + 1)
            for writer in ("self_attn.o_proj", "mlp.down_proj")
        ][: -1 if block == "mlp" else -2]
        return relative(self.inputs(name) * (1 + sum(map(self.outputs, writers))) ** 2)

    def inputs(self, name: str) -> Tensor:
        """The estimate from the matrix's own layer."""
        layer, block, matrix = name.rsplit(".", 2)
        if matrix == "down_proj":
            gate, up = (self.outputs(f"{layer}.mlp.{x}_proj") for x in ("gate", "up"))
            return relative(gate * up)
        if matrix == "o_proj":
            heads = self.outputs(f"{layer}.self_attn.W_pack").view(-1, self.config.head_dim)
            values = heads[-self.config.num_key_value_heads :]
            group = self.config.num_attention_heads // len(values)
            return relative(values.repeat_interleave(group, dim=0).flatten())
        norm = "post_attention" if block == "mlp" else "input"
        return relative(self.read(f"{layer}.{norm}_layernorm.weight").float().square().cpu())

    def outputs(self, name: str) -> Tensor:
        if name not in self.known_outputs:
            inputs = self.inputs(name)
            parts = self.read(f"{name}.weight").split(ROWS_AT_ONCE)
            powers = [rows.to("cpu", torch.float32).square() @ inputs for rows in parts]
            self.known_outputs[name] = relative(torch.cat(powers))
        return self.known_outputs[name]


def relative(powers: Tensor) -> Tensor:
    return (powers / powers.mean()).nan_to_num(1).clamp_min(1e-4)
