"""Terminal output: messages, progress displays, and the conversion of errors to exit statuses."""

import os
import re
import sys
import textwrap
import traceback
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any, NoReturn

import typer

from fastar.errors import ExitStatus, FastarError, FastarWarning
from fastar.runner.execution.display import (
    ProgressCallback,
    TimeRemainingEstimator,
    show_terminal_bar,
)
from fastar.runner.storage.files import DISK_ERRNOS, DiskError
from fastar.version import __version__

LOG_SECONDS = 30.0  # the minimum interval between progress lines in a log
MAX_SUMMARY_LENGTH = 200  # characters; a message of Numba's can have hundreds of lines


def print_message(text: str, *, to_stderr: bool = False) -> None:
    """Print `text`, escaping control characters and those that the stream cannot encode."""
    stream = sys.stderr if to_stderr else sys.stdout
    text = re.sub(r"[\0-\b\v-\x1f\x7f-\x9f]", lambda control: repr(control[0])[1:-1], text)
    encoding = stream.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)


@contextmanager
def report_errors() -> Iterator[None]:
    """Convert an exception into a message and an `ExitStatus`."""
    try:
        with _simplify_warnings():
            yield
            sys.stdout.flush()
    except typer.Exit, BrokenPipeError:
        raise  # Typer handles both
    except DiskError as error:
        _exit_with_error(str(error), ExitStatus.DISK_ERROR)
    except FastarError as error:
        _exit_with_error(str(error), ExitStatus.REFUSED)
    except MemoryError:
        message = "out of memory. Repeat the command with more memory or fewer threads"
        _exit_with_error(message, ExitStatus.REFUSED)
    except Exception as error:
        if isinstance(error, OSError) and error.errno in DISK_ERRNOS:
            # File writers raise `DiskError`, so the failure is on stdout or stderr.
            message = f"cannot write {error.filename or 'the output'}: {error.strerror}"
            _exit_with_error(message, ExitStatus.DISK_ERROR)
        _exit_with_error(_describe_internal_error(error), ExitStatus.INTERNAL_ERROR)


def _describe_internal_error(error: Exception) -> str:
    """Return three lines on `error`, or its traceback if `FASTAR_TRACEBACK` is set."""
    heading = f"internal error in fastar {__version__}"
    if os.environ.get("FASTAR_TRACEBACK"):
        return f"{heading}:\n{''.join(traceback.format_exception(error)).rstrip()}"
    summary = textwrap.shorten(f"{type(error).__name__}: {error}", MAX_SUMMARY_LENGTH)
    return (
        f"{heading}: {summary}\n"
        "Finished work is kept: a run has it in its result or its checkpoint.\n"
        "To get a traceback for a bug report, repeat the command with FASTAR_TRACEBACK=1"
    )


def _exit_with_error(message: str, status: ExitStatus) -> NoReturn:
    with suppress(OSError):  # stderr may be redirected to the full disk
        print_message(f"Error: {message}", to_stderr=True)
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:  # Python would flush again at exit, and change the exit status
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    raise typer.Exit(status) from None


@contextmanager
def _simplify_warnings() -> Iterator[None]:
    """Print each `FastarWarning` as a plain line, without a source location."""
    show_default = warnings.showwarning

    def show_warning(message: Warning | str, category: type[Warning], *location: Any) -> None:
        if issubclass(category, FastarWarning):
            print_message(str(message))
        else:
            show_default(message, category, *location)

    with warnings.catch_warnings(action="always", category=FastarWarning):
        warnings.showwarning = show_warning  # type: ignore[assignment]
        yield


def open_progress_display() -> AbstractContextManager[ProgressCallback]:
    """Return a context that yields a progress callback: a bar on a terminal, or else log lines."""
    return show_terminal_bar() if sys.stderr.isatty() else nullcontext(_ProgressLogger())


def open_spinner(text: str) -> AbstractContextManager[object]:
    """Return a context that shows a spinner with `text`, if stderr is a terminal."""
    from rich.console import Console

    return Console(stderr=True).status(text) if sys.stderr.isatty() else nullcontext()


class _ProgressLogger:
    """A progress callback that prints a line to stderr at increasing intervals."""

    def __init__(self) -> None:
        self._estimator, self._last_line_seconds = TimeRemainingEstimator(), 0.0

    def __call__(self, progress: float) -> None:
        self._estimator.update(progress)
        elapsed = self._estimator.elapsed_seconds
        # The interval grows with the elapsed time, so the log's length grows only logarithmically.
        if (
            elapsed - self._last_line_seconds > max(LOG_SECONDS, elapsed / 20)
            and self._estimator.progress_gain > 0
        ):
            self._last_line_seconds = elapsed
            print_message(str(self._estimator), to_stderr=True)
