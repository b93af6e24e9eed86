"""Torch's private API. None of it is touched on import, or when the fast path is off."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn


def is_transformed() -> bool:
    """Whether something is tracing or transforming tensors, which cannot follow a kernel."""
    return bool(
        torch.jit.is_tracing()
        or torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack()
        or torch.autograd.forward_ad._current_level >= 0
    )


def hook_tables(module: nn.Module) -> list[dict]:
    hooks = [module._forward_hooks, module._forward_pre_hooks]
    return [*hooks, module._backward_hooks, module._backward_pre_hooks]


def global_hook_tables() -> list[dict]:
    return [nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks]


def hooks_so_far() -> int:
    """A count that goes up whenever a hook is registered, on any module."""
    return torch.utils.hooks.RemovableHandle.next_id


def member_tables(module: nn.Module) -> list[dict]:
    """Where a module keeps its children and its parameters."""
    return [module._modules, module._parameters]


def is_compiled(module: nn.Module) -> bool:
    return module._compiled_call_impl is not None


def versions(tensors: Sequence[Tensor]) -> list[int]:
    """Counters that go up with each change in place. Inference tensors have none."""
    try:
        return [tensor._version for tensor in tensors]
    except RuntimeError:
        return [0 if tensor.is_inference() else tensor._version for tensor in tensors]


def mark_static(tensor: Tensor) -> Tensor:
    """Tells torch.compile that the tensor never moves, so that a CUDA graph need not copy it."""
    torch._dynamo.mark_static_address(tensor)
    return tensor


class LazyTensor(Tensor):
    """A tensor of known shape and type, whose values `compute` supplies at their first use."""

    compute: Callable[[], Tensor]

    def __new__(
        cls, compute: Callable[[], Tensor], shape: tuple, dtype: torch.dtype, device: torch.device
    ) -> "LazyTensor":
        tensor = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        tensor.compute = functools.cache(compute)
        return tensor

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Callable, types: tuple, args: tuple = (), kwargs: dict | None = None
    ) -> object:
        from torch.utils._pytree import tree_map_only

        # Accelerate turns every output into float32, which does not count as reading it.
        if func is torch.ops.aten._to_copy.default and kwargs == {"dtype": torch.float32}:
            x = args[0]
            return cls(lambda: x.compute().float(), x.shape, torch.float32, x.device)
        args, options = tree_map_only(cls, lambda x: x.compute(), (args, kwargs or {}))
        return func(*args, **options)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.compute())

    def __reduce_ex__(self, protocol: object) -> str | tuple:
        return self.compute().__reduce_ex__(protocol)

    def tolist(self) -> list:
        return self.compute().tolist()

    def numpy(self, *, force: bool = False) -> object:  # type: ignore[override]
        return self.clone().numpy(force=force)
