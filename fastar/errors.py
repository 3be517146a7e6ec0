"""User-facing errors and warnings, and the command's exit statuses."""

import warnings
from enum import IntEnum
from pathlib import Path


class ExitStatus(IntEnum):
    """The exit statuses of the command. 70, 74 and 75 are those of sysexits.h."""

    FAILED = 1
    REFUSED = 2
    INTERNAL_ERROR = 70
    DISK_ERROR = 74
    STOPPED = 75
    INTERRUPTED = 130


class FastarError(Exception):
    """An error with a self-contained message, which the command prints without a traceback."""


class SpecError(FastarError, ValueError):
    """A spec cannot be run. The message names the key and the cause."""


class RuleError(SpecError):
    """A rule is invalid. The message names the file and the line, if they are known."""


class FastarWarning(RuntimeWarning):
    """A warning about a run. The command prints it without a source location."""


class RecomputedWarning(FastarWarning):
    """An extension must recompute values that the existing result already contains."""


class OlderResultWarning(FastarWarning):
    """A finished result was kept, although the current code or defaults may give other values."""


def warn_caller(message: str, category: type[Warning]) -> None:
    """Issue a warning that points at the first caller outside fastar."""
    warnings.warn(message, category, skip_file_prefixes=(f"{Path(__file__).parent}/",))
