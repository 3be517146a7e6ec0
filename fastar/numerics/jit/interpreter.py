"""Control of Python's garbage collector and signal handlers while Numba compiles.

Python runs a signal handler between any two bytecodes. An exception from it is discarded if it
arises in a finalizer or in one of LLVM's callbacks, and elsewhere in the compiler it can leave
Numba's registries half updated. Either way, Numba then fails with an unrelated error.
"""

import gc
import signal
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any

from fastar.numerics.jit.internals import LlvmFunction, event, global_compiler_lock


def run_compilation(work: Callable[[], object]) -> None:
    """Call `work` without the collector, which would scan a compiler's many objects repeatedly."""
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        work()
    finally:
        if was_collecting:
            gc.enable()


@contextmanager
def defer_signals_in_compiler(*numbers: int) -> Iterator[None]:
    """Postpone the Python handlers of the signals `numbers` while Numba is compiling.

    A postponed handler runs before the next compiler pass, when the compiler returns, or at the
    end of this context, whichever is first. A second signal is never postponed.
    Outside the main thread, which alone runs handlers, this does nothing.
    """
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            deferral = _SignalDeferral()
            stack.callback(deferral.run_pending_handler)
            stack.enter_context(event.install_listener("numba:compiler_lock", deferral))
            for number in numbers:
                if callable(handler := signal.getsignal(number)):
                    deferral.handlers[number] = handler
                    stack.callback(signal.signal, number, handler)
                    signal.signal(number, deferral.handle_signal)
        yield


class _SignalDeferral(event.Listener):
    """Holds a pending signal. Numba notifies it of its lock, which every pass acquires again."""

    def __init__(self) -> None:
        self.handlers: dict[int, Callable[[int, FrameType | None], Any]] = {}
        self._pending_signal: int | None = None

    def handle_signal(self, number: int, frame: FrameType | None) -> None:
        is_repeated, self._pending_signal = self._pending_signal is not None, number
        if is_repeated or _can_raise_in(frame):
            self.run_pending_handler()

    def run_pending_handler(self) -> None:
        if self._pending_signal and threading.current_thread() is threading.main_thread():
            number, self._pending_signal = self._pending_signal, None
            self.handlers[number](number, None)

    def on_start(self, _: object) -> None:
        self.run_pending_handler()

    def on_end(self, _: object) -> None:
        if not global_compiler_lock.is_locked():
            self.run_pending_handler()


def _can_raise_in(frame: FrameType | None) -> bool:
    """Return whether an exception in `frame` would propagate, and leave Numba consistent."""
    stack = [caller.f_code for caller, _ in traceback.walk_stack(frame)]
    if any(code.co_name == "__del__" for code in stack):
        return False
    # A call of LLVM may fail like any other, and a pass can spend seconds in several of them.
    llvm_call = LlvmFunction.__call__.__code__
    is_outermost_llvm_call = stack[:1] == [llvm_call] and llvm_call not in stack[1:]
    return is_outermost_llvm_call or not global_compiler_lock.is_locked()
