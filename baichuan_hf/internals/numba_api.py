"""Numba's private API: the processor that it compiles for, and a safe disk cache."""

import contextlib
import hashlib
import os
import pickle
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numba
from numba.core import cgutils, codegen
from numba.core.base import BaseContext
from numba.core.caching import NullCache
from numba.core.ccallback import CFunc
from numba.core.compiler import CompileResult
from numba.core.serialize import dumps
from numba.core.typing.templates import AttributeTemplate, Signature

__all__ = ["AttributeTemplate", "BaseContext", "CFunc", "Signature", "cgutils"]


def cpu_features() -> set[str]:
    """The host's, unless `NUMBA_CPU_NAME` or `NUMBA_CPU_FEATURES` says otherwise."""
    chosen = numba.config.CPU_FEATURES
    listed = codegen.get_host_cpu_features() if chosen is None else chosen
    return {name[1:] for name in listed.split(",") if name.startswith("+")}


class CheckedCache(NullCache):
    """Keeps each compiled function in a file of its own, with a checksum.

    Numba's own cache runs whatever a file holds, and notices changes only in the function's own
    source file. Here `version` stands for all the source that the function depends on.
    """

    def __init__(self, function: Callable, version: str) -> None:
        self.name, self.version = function.__name__, version

    def path(self, signature: object, context: BaseContext) -> Path:
        home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        tools = (sys.version, numba.__version__, codegen.ll.llvm_version_info)
        key = repr((self.version, str(signature), context.codegen().magic_tuple(), tools))
        name = f"{self.name}-{hashlib.sha256(key.encode()).hexdigest()[:32]}.nbc"
        return Path(numba.config.CACHE_DIR or home, "baichuan_hf", name)

    def load_overload(self, signature: object, context: BaseContext) -> CompileResult | None:
        context.refresh()
        try:
            data = self.path(signature, context).read_bytes()
        except OSError:
            return None
        if hashlib.sha256(data[32:]).digest() != data[:32]:
            return None
        return CompileResult._rebuild(context, *pickle.loads(data[32:]))

    def save_overload(self, signature: object, result: CompileResult) -> None:
        path, data = self.path(signature, result.target_context), dumps(result._reduce())
        with contextlib.suppress(OSError):  # without a cache, the next process compiles again
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=path.parent) as folder:
                Path(folder, "new").write_bytes(hashlib.sha256(data).digest() + data)
                Path(folder, "new").replace(path)


def cached_cfunc(function: Callable, arguments: list[numba.types.Type], version: str) -> CFunc:
    """`function` as a C function that returns nothing."""
    result = CFunc(function, (tuple(arguments), numba.types.void), {}, {"error_model": "numpy"})
    result._cache = CheckedCache(function, version)  # type: ignore[attr-defined]
    result.compile()
    return result


def cached_parallel(function: Callable, version: str) -> Callable:
    result = numba.njit(parallel=True, nogil=True)(function)
    result._cache = CheckedCache(function, version)
    return result
