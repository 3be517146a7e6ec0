"""Arguments and options that several commands share, and their parsers."""

import math
import re
from pathlib import Path
from typing import Annotated

import typer

from fastar.errors import FastarError

_SECONDS_PER_UNIT = {"s": 1, "m": 60, "min": 60, "h": 3600, "d": 86_400, "": 1}
_SLURM_TIME_PATTERNS = (
    r"(?:(?P<h>\d+):)?(?P<m>\d+):(?P<s>\d+)",
    r"(?P<d>\d+)-(?P<h>\d+)(?::(?P<m>\d+)(?::(?P<s>\d+))?)?",
)


def parse_duration(text: str) -> float:
    """Return the seconds in `text`: 90, 30s, 10m, 2h, 1d, or Slurm's 59:30 or 2-12."""
    text = str(text).strip()
    if slurm_match := next(
        filter(None, (re.fullmatch(pattern, text) for pattern in _SLURM_TIME_PATTERNS)), None
    ):
        duration = sum(
            float(digits) * _SECONDS_PER_UNIT[unit]
            for unit, digits in slurm_match.groupdict("0").items()
        )
    elif unit_match := re.fullmatch(r"(\d*\.?\d+(?:e-?\d+)?) ?(s|m|min|h|d|)", text):
        duration = float(unit_match[1]) * _SECONDS_PER_UNIT[unit_match[2]]
    else:
        duration = math.inf if text.upper() in ("UNLIMITED", "INFINITE") else math.nan
    if not duration > 0:
        raise typer.BadParameter(f"{text!r} is not a time such as 90, 30s, 10m, 2h or 01:30:00")
    return duration


def split_commas(options: list[str] | None) -> list[str]:
    """Return the items in `options`, the comma-separated values of a repeatable option."""
    return [item.strip() for option in options or () for item in option.split(",")]


def parse_alpha_range(text: str) -> tuple[float, float]:
    """Return the inclusive bounds on α in `text`: 100, 10:100, 10: or :100."""
    first, colon, last = text.partition(":")
    try:
        low, high = (float(first or 0), float(last or "inf")) if colon else (float(text),) * 2
    except ValueError:
        low = high = math.nan
    if not low <= high:
        raise FastarError(
            f"--alpha: {text!r} is not a number, or an increasing range such as 10:100"
        )
    return low, high


SpecArgument = Annotated[Path, typer.Argument(metavar="SPEC", help="A TOML spec.")]
ResultArgument = Annotated[
    Path, typer.Argument(metavar="FILE", help="A result, or the checkpoint of an unfinished run.")
]
OutputOption = Annotated[
    Path | None,
    typer.Option(
        "-o",
        "--output",
        metavar="FILE",
        help="The result. By default the spec's name with .h5, in the current directory.",
    ),
]
SettingsOption = Annotated[
    list[str] | None,
    typer.Option(
        "--set", metavar="KEY=VALUE", help="Change a key, as in model.lam=0.2. Repeatable."
    ),
]
ThreadsOption = Annotated[
    int | None,
    typer.Option(
        "--threads", min=1, metavar="N", help="By default, the CPUs that this job may use."
    ),
]
OverwriteOption = Annotated[
    bool,
    typer.Option("--overwrite", help="Replace a finished result, or another run's checkpoint."),
]
ExtendOption = Annotated[
    bool,
    typer.Option(
        "--extend", help="Keep what the result has, and add replicas, swept values or a later end."
    ),
]
