"""Cooperative cancellation. Work that sees the flag discards its step in progress and returns."""

from typing import NamedTuple, Self

import numpy as np

from fastar.numerics.arrays import Integers
from fastar.numerics.jit.compilation import compile_methods
from fastar.numerics.jit.intrinsics import load_atomic


class Cancelled(BaseException):
    """Unwinds Python code whose flag is set. `except Exception` does not catch it."""


class CancellationFlag(NamedTuple):
    """A flag that any thread can set, and that Python and kernels can read. It is never cleared.

    It is read by `address`, so the copies that `copy_per_thread` makes see a later `set` of the
    original, which must outlive them.
    """

    word: Integers  # one element, nonzero once the flag is set
    address: int  # of `word`

    @classmethod
    def create(cls) -> Self:
        """Return a flag that is not set."""
        word = np.zeros(1, np.int64)
        return cls(word, word.ctypes.data)

    def set(self) -> None:
        """Request cancellation."""
        self.word[0] = 1

    def is_set(self) -> bool:
        """Return whether cancellation has been requested. Compiled code may call this method."""
        return load_atomic(self.address) != 0

    def raise_if_set(self) -> None:
        """Raise `Cancelled` if cancellation has been requested."""
        if self.is_set():
            raise Cancelled


compile_methods(is_set=lambda self: self.instance_class.is_set)
