"""The cancellation flag, in Python and in a kernel."""

import threading

import pytest

from fastar.numerics.cancellation import CancellationFlag, Cancelled
from fastar.numerics.jit.compilation import kernel, precompile_kernel


@kernel
def count_until_cancelled(cancellation, limit):
    count = 0
    while count < limit and not cancellation.is_set():
        count += 1
    return count


def test_running_kernel_sees_flag_set_by_another_thread():
    cancellation, limit = CancellationFlag.create(), 10**11
    precompile_kernel(count_until_cancelled, cancellation, limit)
    assert count_until_cancelled(cancellation, 5) == 5
    threading.Timer(0.05, cancellation.set).start()
    assert count_until_cancelled(cancellation, limit) < limit


def test_raise_if_set_raises_only_after_set():
    cancellation = CancellationFlag.create()
    cancellation.raise_if_set()
    cancellation.set()
    with pytest.raises(Cancelled):
        cancellation.raise_if_set()
