"""The parallel loop that distributes replicas or samples over a team of threads."""

import ctypes
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from fastar.numerics.jit import affinity  # noqa: F401 (loads OpenMP before Numba can)
from fastar.numerics.jit.compilation import HEAP_OPTIONS, NO_WRAPPER_OPTIONS, inline, routine
from fastar.numerics.jit.internals import cgutils, threading_layer
from fastar.numerics.jit.memory import PerThread, get_thread_copy

# Numba would create a multiprocessing lock when it starts its threads. That fixes the program's
# start method, and leaks a semaphore if the process is killed. Its thread lock remains in use.
threading_layer._backend_init_process_lock = nullcontext()

_workqueue_lock = threading.Lock()
_thread_state = threading.local()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: setattr(_thread_state, "has_forked", True))


@contextmanager
def use_thread_team(requested_size: int) -> Iterator[int]:
    """Set the calling thread's team to at most `requested_size` threads. Yield the actual size.

    GNU OpenMP keeps a team for each thread. In a forked child, the thread that forked would
    deadlock waiting for its old team, so it gets size 1. Threads that the child starts get new
    teams.
    """
    if requested_size <= 1 or hasattr(_thread_state, "has_forked"):
        yield 1
        return
    previous_size, layer = numba.get_num_threads(), numba.threading_layer()
    limit = numba.config.NUMBA_NUM_THREADS
    if layer == "omp":
        from numba.np.ufunc import omppool

        # Numba aborts a forked child that uses OpenMP without relaunching its threads.
        ctypes.CFUNCTYPE(None, ctypes.c_int)(omppool.launch_threads)(limit)
        # Numba's default counts only the CPUs of the thread that imported it, pinned or not.
        limit = limit if "NUMBA_NUM_THREADS" in os.environ else os.cpu_count() or limit
    size = min(requested_size, limit)
    threading_layer._set_num_threads(size)  # unlike the public function, it may exceed the default
    try:
        # Numba's workqueue layer aborts if two teams use it concurrently.
        with _workqueue_lock if layer == "workqueue" else nullcontext():
            yield size
    finally:
        threading_layer._set_num_threads(previous_size)


@inline
def run_in_parallel(
    function: Any, arguments: tuple[Any, ...], count: int, scratch: PerThread
) -> None:
    """Call `function(*arguments, i, thread_scratch)` for each i in `range(count)`.

    `scratch` sets the number of threads, and holds each one's `thread_scratch`. `function` must not
    raise: the exception would be lost.
    """
    task = _create_task(_run_thread_iterations, (function, arguments, count, scratch))
    if scratch.thread_count == 1:
        _run_task(task, 0)
    else:
        _run_task_on_threads(task[0], task[1], scratch.thread_count)


@routine
def _run_thread_iterations(
    function: Any, arguments: Any, count: int, scratch: PerThread, thread: int
) -> None:
    for i in range(thread, count, scratch.thread_count):
        # Numba cannot compile `(*arguments, ...)`.
        function(*(arguments + (i, get_thread_copy(scratch, thread))))  # noqa: RUF005


@numba.njit(**HEAP_OPTIONS, **NO_WRAPPER_OPTIONS, parallel=True)
def _run_task_on_threads(code: int, data: int, thread_count: int) -> None:
    # Numba compiles a `prange` body three times, and cannot pass it nested tuples: hence pointers.
    for thread in numba.prange(thread_count):
        _run_task((code, data), thread)


def _get_task_type(context: Any) -> Any:
    return context.call_conv.get_function_type(types.none, (types.intp, types.intp))


@intrinsic
def _create_task(typing_context: Any, function: Any, arguments: Any) -> Any:
    """Return a task that calls `function(*arguments, thread)`, as the addresses (code, data).

    `code` is a function of (data, thread). `data` holds `arguments`, on the caller's stack.
    """
    call_signature = typing_context.resolve_function_type(function, (*arguments, types.intp), {})

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        data, module = cgutils.alloca_once_value(builder, values[1]), builder.module
        code = ir.Function(module, _get_task_type(context), module.get_unique_name("task"))
        code.linkage = "internal"
        body = ir.IRBuilder(code.append_basic_block())
        address, thread = context.call_conv.get_arguments(code)
        unpacked = cgutils.unpack_tuple(body, body.load(body.inttoptr(address, data.type)))
        context.get_function(function, call_signature)(body, (*unpacked, thread))
        context.call_conv.return_native_none(body)
        return cgutils.pack_array(builder, [builder.ptrtoint(p, thread.type) for p in (code, data)])

    return types.UniTuple(types.intp, 2)(function, arguments), emit


@intrinsic
def _run_task(_: Any, task: Any, thread: Any) -> Any:
    """Run `task`, from `_create_task`, as thread number `thread`."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address, data = cgutils.unpack_tuple(builder, values[0])
        code = builder.inttoptr(address, _get_task_type(context).as_pointer())
        result = cgutils.alloca_once(builder, context.get_value_type(types.none))
        exception = cgutils.alloca_once(builder, _get_task_type(context).args[1].pointee)
        builder.call(code, (result, exception, data, values[1]))
        return context.get_dummy_value()

    return types.none(task, types.intp), emit
