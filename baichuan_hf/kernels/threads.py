"""Runs a table of kernel calls on all threads, inside one parallel region.

A row is a kernel's address, its number of tasks, and its arguments. Threads draw tasks from a
counter, so a slow core does less, and no thread starts a row before the last one is finished.
"""

import os
import threading

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import types

from ..internals.numba_api import cached_parallel
from .compiler import SOURCE_VERSION, Kinds, instruction
from .vectors import I64, IS_X86, Emitter

MAX_ARGUMENTS = 16
# One table at a time: it uses every core, and Numba's fallback threading layer is not reentrant.
_running = threading.Lock()
_first_process = os.getpid()


@instruction()
def call(b: ir.IRBuilder, _: Kinds, row: ir.Value, task: ir.Value, thread: ir.Value) -> None:
    """Every argument fills one machine word, and C lets a function ignore the spare ones."""
    start = b.inttoptr(row, I64.as_pointer())
    address, _, *args = (b.load(b.gep(start, [I64(i)])) for i in range(MAX_ARGUMENTS + 2))
    function = ir.FunctionType(ir.VoidType(), [I64] * (MAX_ARGUMENTS + 2))
    b.call(b.inttoptr(address, function.as_pointer()), [task, thread, *args])


@instruction(lambda _: types.int64)
def count_up(b: ir.IRBuilder, _: Kinds, counter: ir.Value) -> ir.Value:
    return b.atomic_rmw("add", b.inttoptr(counter, I64.as_pointer()), I64(1), "acq_rel")


@instruction(lambda _: types.int64)
def poll(b: ir.IRBuilder, _: Kinds, counter: ir.Value) -> ir.Value:
    if IS_X86:
        Emitter(b, 1).call("llvm.x86.sse2.pause", ir.VoidType())
    return b.load_atomic(b.inttoptr(counter, I64.as_pointer()), "acquire", 8)


@numba.njit(nogil=True)
def work(table: np.ndarray, counters: int, thread: int) -> None:
    for index in range(len(table)):
        tasks, drawn, finished = table[index, 1], counters + 16 * index, counters + 16 * index + 8
        task = count_up(drawn)
        while task < tasks:
            call(np.int64(table.ctypes.data) + index * table.strides[0], task, thread)
            count_up(finished)
            task = count_up(drawn)
        while poll(finished) < tasks:
            pass


def work_together(table: np.ndarray, counters: int, threads: int) -> None:
    for thread in numba.prange(threads):
        work(table, counters, np.int64(thread))


_work_together = cached_parallel(work_together, SOURCE_VERSION)


def usable_threads() -> int:
    if os.getpid() != _first_process:  # OpenMP does not survive a fork
        return 1
    return min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS)


def run(table: np.ndarray, threads: int) -> None:
    counters, wanted = np.zeros((len(table), 2), np.int64), torch.get_num_threads()
    if threads == 1:
        return work(table, counters.ctypes.data, 0)
    with _running:
        numba.set_num_threads(threads)
        _work_together(table, counters.ctypes.data, threads)
    if torch.get_num_threads() != wanted:  # Numba's start resets the OpenMP setting they share
        torch.set_num_threads(wanted)
