"""Logits that are computed only if someone reads them. Most training loops never do."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..internals import torch_api
from ..kernels.dispatch import cpu_fast_path, fast_quantized_linear
from ..kernels.tiled import Context, Matrix, result_dtype, save, saved
from ..model.ops import normalized_linear
from ..model.quantized import Blocks


def project(hidden: Tensor, weight: Matrix, normalize: bool, dtype: torch.dtype) -> Tensor:
    """The head's logits, as under the autocast setting that gave `dtype`."""
    is_cast = not dtype == hidden.dtype == getattr(weight, "dtype", dtype)
    with torch.autocast(hidden.device.type, dtype if is_cast else None, is_cast):
        if isinstance(weight, Blocks):
            return fast_quantized_linear(hidden, weight)
        with cpu_fast_path(hidden):
            return (normalized_linear if normalize else F.linear)(hidden, weight)


def marks(weight: Matrix) -> list:
    """Changes when a trainable head does. Fused optimizers leave its version counter alone."""
    if isinstance(weight, Blocks) or not weight.requires_grad:
        return []
    return [*torch_api.versions([weight]), weight.detach()[:, 0].clone()]


class DeferredLogits(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, hidden: Tensor, weight: Matrix, normalize: bool) -> Tensor:
        ctx.normalize, ctx.dtype = normalize, (dtype := result_dtype(hidden))
        save(ctx, weight, hidden)
        ctx.set_materialize_grads(False)
        before, x = marks(weight), hidden.detach()

        @torch.no_grad()
        def compute() -> Tensor:
            now = marks(weight)
            if before and now and not (now[0] == before[0] and now[1].equal(before[1])):
                raise RuntimeError(
                    "The head has changed since this forward pass, whose logits were never"
                    " computed. Read `.logits` before the optimizer's step."
                )
            return project(x, weight, normalize, dtype)

        return torch_api.LazyTensor(compute, (*x.shape[:-1], weight.shape[0]), dtype, x.device)

    @staticmethod
    def backward(ctx: Context, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return None, None, None
        weight, (hidden,) = saved(ctx)
        hidden = hidden.detach().requires_grad_(ctx.needs_input_grad[0])
        if isinstance(weight, Tensor):
            weight = weight.detach().requires_grad_(ctx.needs_input_grad[1])
        with torch.enable_grad():
            project(hidden, weight, ctx.normalize, ctx.dtype).backward(grad)
        return hidden.grad, getattr(weight, "grad", None), None
