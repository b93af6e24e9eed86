"""The model's operations, in plain torch.

Each is `overridable` as torch's own functions are, so a torch function mode can replace it.
"""

import functools
from collections.abc import Callable
from typing import TypeVar, cast

import torch
import torch.nn.functional as F
from torch import Tensor

Operation = TypeVar("Operation", bound=Callable[..., Tensor])


def overridable(operation: Operation) -> Operation:
    @functools.wraps(operation)
    def dispatch(*args: object) -> Tensor:
        if not torch.compiler.is_compiling() and torch.overrides.has_torch_function(args):
            return torch.overrides.handle_torch_function(dispatch, args, *args)
        return operation(*args)

    return cast(Operation, dispatch)


@overridable
def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return weight * F.rms_norm(x.float(), x.shape[-1:], eps=eps).to(x.dtype)


@overridable
def gated_silu(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up


@overridable
def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turns the two halves of each head against each other."""
    first, second = x.chunk(2, dim=-1)
    return torch.cat((first * cos - second * sin, second * cos + first * sin), dim=-1).to(x.dtype)


def row_norms(weight: Tensor) -> Tensor:
    """The rows' lengths, kept above zero so that a row of zeros gives logits of zero."""
    norms = torch.linalg.vector_norm(weight, dim=-1)
    return norms.clamp_min(max(1e-12, torch.finfo(norms.dtype).tiny))


def unit_rows(weight: Tensor) -> Tensor:
    return weight / row_norms(weight)[:, None]


@overridable
def normalized_linear(x: Tensor, weight: Tensor) -> Tensor:
    """`F.linear(x, unit_rows(weight))`, without a second copy of the weight."""
    product = F.linear(x, weight)
    return product / row_norms(weight).to(product.dtype)
