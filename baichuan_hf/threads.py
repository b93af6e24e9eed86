"""Runs a table of kernel calls on all threads, inside one parallel region.

A row is a kernel's address, its number of tasks, and its arguments. Threads draw tasks from a
counter, so a slow core does less, and no thread starts a row before the last one is finished.
"""

import functools
import os
import threading
from collections.abc import Callable
from typing import Any

import torch

from .jit import cached
from .simd import BFLOAT16, FLOAT16, I64, IS_X86, Emitter, instruction, ir, nothing

try:
    import numba
    import numpy as np
    from numba import types
except ImportError:
    raise

MAX_ARGUMENTS = 18
POINTERS = {
    torch.float32: types.CPointer(types.float32),
    torch.bfloat16: types.CPointer(BFLOAT16),
    torch.float16: types.CPointer(FLOAT16),
    torch.int32: types.CPointer(types.int32),
    torch.uint8: types.CPointer(types.uint8),
}
# One table at a time: it uses every core, and Numba's fallback threading layer is not reentrant.
_running = threading.Lock()
_first_process = os.getpid()


@functools.cache
def compiled(kernel: Callable[..., None], kinds: tuple[Any, ...]) -> Any:
    """The kernel as a C function, for arguments that are tensors of these types, ints or None."""
    known = POINTERS | {int: types.int64, None: types.none}
    signature = types.void(types.int64, *(known[kind] for kind in kinds))
    return cached(functools.partial(numba.cfunc, signature, error_model="numpy"), kernel)


@instruction(nothing)
def call(b: Any, _: Any, row: Any, task: Any) -> None:
    """Every argument fills one machine word, and C lets a function ignore the spare ones."""
    start = b.inttoptr(row, I64.as_pointer())
    address, _, *args = (b.load(b.gep(start, [I64(i)])) for i in range(MAX_ARGUMENTS + 2))
    function = ir.FunctionType(ir.VoidType(), [I64] * (MAX_ARGUMENTS + 1))
    b.call(b.inttoptr(address, function.as_pointer()), [task, *args])


@instruction(lambda _: types.int64)
def count_up(b: Any, _: Any, counter: Any) -> Any:
    return b.atomic_rmw("add", b.inttoptr(counter, I64.as_pointer()), I64(1), "acq_rel")


@instruction(lambda _: types.int64)
def poll(b: Any, _: Any, counter: Any) -> Any:
    if IS_X86:
        Emitter(b, 1).call("llvm.x86.sse2.pause", ir.VoidType())
    return b.load_atomic(b.inttoptr(counter, I64.as_pointer()), "acquire", 8)


@numba.njit(nogil=True)
def work(table: Any, counters: int) -> None:
    for index in range(len(table)):
        tasks, drawn, finished = table[index, 1], counters + 16 * index, counters + 16 * index + 8
        task = count_up(drawn)
        while task < tasks:
            call(np.int64(table.ctypes.data) + index * table.strides[0], task)
            count_up(finished)
            task = count_up(drawn)
        while poll(finished) < tasks:
            pass


def work_together(table: Any, counters: int, threads: int) -> None:
    for _ in numba.prange(threads):
        work(table, counters)


_work_together = cached(functools.partial(numba.njit, parallel=True, nogil=True), work_together)


def run(table: Any) -> None:
    counters = np.zeros((len(table), 2), np.int64)
    wanted = torch.get_num_threads()
    threads = min(wanted, numba.config.NUMBA_NUM_THREADS)
    if threads == 1 or os.getpid() != _first_process:  # OpenMP does not survive a fork
        return work(table, counters.ctypes.data)
    with _running:
        numba.set_num_threads(threads)
        _work_together(table, counters.ctypes.data, threads)
    if torch.get_num_threads() != wanted:  # Numba's start resets the OpenMP setting they share
        torch.set_num_threads(wanted)
