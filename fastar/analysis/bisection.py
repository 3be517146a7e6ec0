"""Bisection on a binary outcome that may be unknown, over any number of decades."""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import numpy as np

UNKNOWN_OUTCOME = math.nan  # an outcome is 0, 1 or this
_SCAN_COUNT = 5  # values tried inside a range whose ends have the same outcome
_GUESS_OFFSETS = np.array([-0.006, 0.006, -0.018, 0.018, -0.05, 0.05])  # relative to the guess
_ZERO_FRACTION = 1e-30  # of the range; smaller values count as 0
# The relative width to which an interval between a known and an unknown outcome is bisected.
_UNKNOWN_EDGE_TOLERANCE = 0.01


class Bracket(NamedTuple):
    """An interval in which the outcome changes. `status` is ok, undecided or none in range."""

    status: str
    lower: float = math.nan
    upper: float = math.nan
    below: float = (
        UNKNOWN_OUTCOME  # the outcome at `lower`, or without a bracket at the start of the range
    )
    above: float = UNKNOWN_OUTCOME


def find_bracket(
    classify: Callable[[float], float],
    low: float,
    high: float,
    tolerance: float,
    guess: float = math.nan,
) -> Bracket:
    """Return a `Bracket` within [`low`, `high`] in which `classify(value)` changes.

    `classify` returns 0, 1 or `UNKNOWN_OUTCOME`. `tolerance` is the bracket's relative width.
    Values near `guess` are tried first. If unknown outcomes lie between the two known ones, the
    bracket encloses them and its status is "undecided".
    """
    outcomes: dict[float, float] = {}
    zero_threshold = _ZERO_FRACTION * (high - low)

    def is_narrow(start: float, end: float, tolerance: float) -> bool:
        return end - start <= max(
            tolerance * min(abs(start), abs(end)), zero_threshold, math.ulp(start)
        )

    near_guess = [value for value in (guess * (1 + _GUESS_OFFSETS)).tolist() if low < value < high]
    for value in (*near_guess, low, high, *list_scan_values(low, high, _SCAN_COUNT)):
        if _find_change(outcomes) is None:
            outcomes[value] = classify(value)
    # If all known outcomes are equal, the other one may occur next to an unknown one.
    while _find_change(outcomes) is None and (
        edges := [
            edge
            for edge in _list_unknown_edges(outcomes)
            if not is_narrow(*edge, _UNKNOWN_EDGE_TOLERANCE)
        ]
    ):
        value = _choose_midpoint(*edges[0], zero_threshold)
        outcomes[value] = classify(value)
    while (ends := _find_change(outcomes)) is not None:
        end_outcomes = outcomes[ends[0]], outcomes[ends[1]]
        if is_narrow(*ends, tolerance):
            return Bracket("ok", *ends, *end_outcomes)
        unknown_values = sorted(value for value in outcomes if ends[0] < value < ends[1])
        gaps = (
            [(ends[0], unknown_values[0]), (unknown_values[-1], ends[1])]
            if unknown_values
            else [ends]
        )
        gaps = [gap for gap in gaps if not is_narrow(*gap, tolerance / 4)]
        if not gaps:
            return Bracket("undecided", *ends, *end_outcomes)
        value = _choose_midpoint(*max(gaps, key=lambda gap: gap[1] - gap[0]), zero_threshold)
        outcomes[value] = classify(value)
    status = "undecided" if any(map(math.isnan, outcomes.values())) else "none in range"
    return Bracket(status, below=outcomes[low], above=outcomes[high])


def list_scan_values(low: float, high: float, count: int) -> list[float]:
    """Return `count` evenly spaced values between `low` and `high`.

    If the range spans decades, append `count` logarithmically spaced values.
    """
    values = np.linspace(low, high, count + 2)[1:-1].tolist()
    near, far = sorted((low, high), key=abs)
    if low * high >= 0 and abs(far) > 30 * abs(near):
        values += np.geomspace(near or far * 1e-6, far, count + 2)[1:-1].tolist()
    return values


def _choose_midpoint(start: float, end: float, zero_threshold: float) -> float:
    """Return the geometric mean of `start` and `end`, or the arithmetic one if they are close."""
    if start < 0 < end:
        return 0.0
    near, far = sorted((abs(start), abs(end)))
    if far < 4 * near:
        return (start + end) / 2
    # If one end is 0, descend by growing factors: most thresholds are within a few decades of the
    # range.
    middle = (
        math.sqrt(near) * math.sqrt(far)
        if near
        else max(far * far * _ZERO_FRACTION / zero_threshold / 4, zero_threshold)
    )
    return math.copysign(min(middle, far / 2), start + end)


def _find_change(outcomes: dict[float, float]) -> tuple[float, float] | None:
    """Return the lowest two adjacent values with known, different `outcomes`, or None."""
    known = sorted(value for value, outcome in outcomes.items() if not math.isnan(outcome))
    return next(((a, b) for a, b in pairwise(known) if outcomes[a] != outcomes[b]), None)


def _list_unknown_edges(outcomes: dict[float, float]) -> list[tuple[float, float]]:
    """Return the pairs of adjacent values of which exactly one has a known outcome."""
    neighbours = pairwise(sorted(outcomes))
    return [(a, b) for a, b in neighbours if math.isnan(outcomes[a]) != math.isnan(outcomes[b])]
