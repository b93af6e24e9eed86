"""From Python to machine code: kernels, and the hand-written instructions that they call.

A kernel is a Numba function `kernel(task, thread, *arguments)`. It sees tensors as typed pointers.
Numba has no 16-bit floats, so `uint16` stands for bfloat16 and `int16` for float16.
"""

import functools
import hashlib
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import TypeAlias

import torch
from llvmlite import ir
from numba import extending, types

from ..internals.numba_api import AttributeTemplate, BaseContext, CFunc, cached_cfunc, cgutils

Pointer: TypeAlias = types.CPointer
Kinds: TypeAlias = tuple[types.Type, ...]
ELEMENTS = {
    torch.float32: types.float32,
    torch.bfloat16: types.uint16,
    torch.float16: types.int16,
    torch.int64: types.int64,
    torch.int32: types.int32,
    torch.uint8: types.uint8,
}
_here = Path(__file__).parent
_sources = [*sorted(_here.glob("*.py")), _here.parent / "model" / "quantized.py"]
SOURCE_VERSION = hashlib.sha256(b"".join(map(Path.read_bytes, _sources))).hexdigest()


class Static(types.Dummy):
    """The type of an argument that is known when compiling. Kernels read its int attributes."""

    def __init__(self, value: Hashable) -> None:
        self.value = value
        super().__init__(repr(value))


extending.register_model(Static)(extending.models.OpaqueModel)


@extending.infer_getattr
class StaticAttributes(AttributeTemplate):
    key = Static

    def generic_resolve(self, kind: Static, name: str) -> types.Type:
        return types.int64


@extending.lower_getattr_generic(Static)
def static_attribute(
    _: BaseContext, b: ir.IRBuilder, kind: Static, __: object, name: str
) -> object:
    return ir.IntType(64)(int(getattr(kind.value, name)))


@functools.cache
def compiled(kernel: Callable[..., None], kinds: tuple[Hashable, ...]) -> CFunc:
    """The kernel for arguments of these kinds: a tensor's dtype, `int`, or a static value."""
    known: dict[Hashable, types.Type] = {dtype: Pointer(x) for dtype, x in ELEMENTS.items()}
    known[int] = types.int64
    arguments = [known.get(kind) or Static(kind) for kind in kinds]
    return cached_cfunc(kernel, [types.int64, types.int64, *arguments], SOURCE_VERSION)


def instruction(result: Callable[..., types.Type] = lambda *_: types.void) -> Callable:
    """Makes `emit(builder, argument types, *arguments)` callable from a kernel.

    `result` maps the argument types to the type returned. Static arguments arrive as their values.
    """

    def decorate(emit: Callable[..., ir.Value | None]) -> Callable:
        def typer(_: object, *kinds: types.Type) -> tuple:
            def generate(context: BaseContext, b: ir.IRBuilder, _: object, args: list) -> ir.Value:
                pairs = zip(kinds, cgutils.unpack_tuple(b, args[0]), strict=True)
                values = [kind.value if isinstance(kind, Static) else x for kind, x in pairs]
                return emit(b, kinds, *values) or context.get_dummy_value()

            return result(*kinds)(types.StarArgTuple.from_types(kinds)), generate

        typer.__name__ = emit.__name__
        return extending.intrinsic(typer)

    return decorate


@instruction(lambda pointer, _: pointer)
def at(b: ir.IRBuilder, _: Kinds, pointer: ir.Value, offset: ir.Value) -> ir.Value:
    return b.gep(pointer, [offset])
