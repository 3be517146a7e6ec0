"""The interface between a run and its caller: stop requests, checkpoint interval and reporting."""

import math
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType

CHECKPOINT_SECONDS = 60.0

STOP_SIGNALS = [  # Windows has no USR1
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)
]


class RunStopped(BaseException):
    """A run stopped early on request. Like `KeyboardInterrupt`, it bypasses `except Exception`."""


def _ignore_report(report: object) -> None:
    pass


@dataclass
class Supervisor:
    """Tells a run when to checkpoint and when to stop, and receives its messages and progress."""

    checkpoint_seconds: float = CHECKPOINT_SECONDS
    deadline: float = math.inf  # the time limit, as a value of `time.monotonic`
    print_message: Callable[[str], None] = _ignore_report
    show_progress: Callable[[float], None] = _ignore_report
    is_cancelled: Callable[[], bool] = lambda: False  # polled; acts like a stop signal
    # After this time, no slice starts, but those in progress finish. It ends an MPI batch.
    soft_deadline: float = math.inf
    received_signal: signal.Signals | None = None
    has_advanced: bool = False  # whether some job has completed a slice in this run
    _raises_on_signal: bool = False

    def should_stop(self) -> bool:
        """Return whether the run must start no further slice."""
        return self.should_interrupt() or time.monotonic() > self.soft_deadline

    def should_interrupt(self) -> bool:
        """Return whether the run must discard its steps in progress and stop.

        The time limit applies only once some job has advanced. Thus every run makes progress, even
        if a single step takes longer than the limit.
        """
        is_timed_out = self.has_advanced and time.monotonic() > self.deadline
        return is_timed_out or self.received_signal is not None or self.is_cancelled()

    def raise_if_signalled(self) -> None:
        """Raise `RunStopped` if a stop signal has arrived.

        Use this in work that must ignore the time limit, lest a short limit never get past it.
        """
        if self.received_signal is not None:
            raise RunStopped

    @contextmanager
    def catch_signals(self) -> Iterator[None]:
        """Within the block, record the first of `STOP_SIGNALS` in `received_signal`."""
        previous = {number: signal.signal(number, self._handle_signal) for number in STOP_SIGNALS}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    @contextmanager
    def raise_on_signal(self) -> Iterator[None]:
        """Within the block, make a stop signal raise `RunStopped` immediately.

        Use this for work that has no state to save and does not poll, such as compilation.
        """
        self._raises_on_signal = True
        try:
            self.raise_if_signalled()
            yield
        except Exception:
            self.raise_if_signalled()  # a library may have wrapped `RunStopped` in its own error
            raise
        finally:
            self._raises_on_signal = False
        self.raise_if_signalled()

    def _handle_signal(self, number: int, frame: FrameType | None) -> None:
        self.received_signal = self.received_signal or signal.Signals(number)
        if self._raises_on_signal:
            raise RunStopped
