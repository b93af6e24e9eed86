"""Logits that are computed only if someone reads them. Most training loops never do."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map_only

from .fast_path import fast_path
from .ops import normalized_linear
from .products import result_dtype


class Deferred(Tensor):
    """A tensor of known shape and type, whose values `compute` supplies at their first use."""

    compute: Callable[[], Tensor]
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, compute: Callable[[], Tensor], shape: Any, dtype: Any, device: Any) -> Any:
        tensor = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        tensor.compute = functools.cache(compute)
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        # Accelerate turns every output into float32, which is not reading it.
        if func is torch.ops.aten._to_copy.default and kwargs == {"dtype": torch.float32}:
            x = args[0]
            return cls(lambda: x.compute().float(), x.shape, torch.float32, x.device)
        args, kwargs = tree_map_only(cls, lambda x: x.compute(), (args, kwargs))
        return func(*args, **kwargs)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.compute())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.compute().__reduce_ex__(protocol)

    def tolist(self) -> Any:
        return self.compute().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.clone().numpy(force=force)


def project(hidden: Tensor, weight: Tensor, normalize: bool, dtype: torch.dtype) -> Tensor:
    """The head's logits, as under the autocast setting that gave `dtype`."""
    is_cast = not dtype == hidden.dtype == weight.dtype
    with torch.autocast(hidden.device.type, dtype if is_cast else None, is_cast), fast_path(hidden):
        return (normalized_linear if normalize else F.linear)(hidden, weight)


class DeferredLogits(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, normalize: bool) -> Tensor:
        ctx.options = options = (normalize, result_dtype(hidden))
        ctx.save_for_backward(hidden, weight)
        ctx.set_materialize_grads(False)
        # The caller may read the logits after the optimizer has moved the head.
        inputs = (hidden.detach(), weight.clone() if weight.requires_grad else weight)
        shape = (*hidden.shape[:-1], len(weight))
        return Deferred(lambda: project(*inputs, *options), shape, options[1], hidden.device)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Any, ...]:
        if grad is None:
            return None, None, None
        inputs = [x.detach().requires_grad_() if x.requires_grad else x for x in ctx.saved_tensors]
        with torch.enable_grad():
            project(*inputs, *ctx.options).backward(grad)
        return inputs[0].grad, inputs[1].grad if inputs[1].requires_grad else None, None


deferred_logits = DeferredLogits.apply
