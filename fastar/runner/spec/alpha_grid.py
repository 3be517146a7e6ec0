"""The output grid: the values of α at which a result is recorded."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from fastar.errors import SpecError
from fastar.numerics.arrays import Floats
from fastar.runner.spec.tables import MAX_OUTPUTS
from fastar.runner.spec.values import round_coordinate


def build_alpha_grid(table: Mapping[str, Any]) -> Floats:
    """Return the sorted, distinct, rounded values of α for the validated [alpha] `table`."""
    values = build_unrounded_grid(table)
    if "at" in table:
        return np.unique(values)
    return truncate_grid(np.unique([*map(round_coordinate, values[:-1].tolist())]), table["end"])


def build_unrounded_grid(table: Mapping[str, Any]) -> Floats:
    """Return the values of α for `table`, with roundoff errors and duplicates.

    This is a hundred times faster than `build_alpha_grid`.
    """
    if "at" in table:
        return np.array(table["at"])
    indices = np.arange(count_grid_values(table))
    if "step" in table:
        interior = table["step"] * indices
    else:
        interior = 10.0 ** (math.log10(table["first"]) + indices / table["per_decade"])
    return np.concatenate([[0.0], interior, [table["end"]]])


def count_grid_values(table: Mapping[str, Any]) -> int:
    """Return the number of values of α for `table`, not counting the implicit 0 and `end`.

    Raise `SpecError` if a regular grid exceeds `MAX_OUTPUTS`.
    """
    if "at" in table:
        return len(table["at"])
    key, end = "step" if "step" in table else "per_decade", table["end"]
    if key == "step":
        step_count = end / table[key]
    else:
        step_count = table[key] * (math.log10(end) - math.log10(table["first"]))
    if step_count > MAX_OUTPUTS:
        raise SpecError(
            f"alpha.{key}: gives {step_count:.3g} outputs up to end = {end:g}; "
            f"the limit is {MAX_OUTPUTS:,}"
        )
    return max(math.ceil(step_count), 0)


def truncate_grid(alpha: Floats, end: float) -> Floats:
    """Return the values of `alpha` below `end`, followed by `end`.

    A value that differs from `end` only by roundoff is dropped.
    """
    return np.append(alpha[alpha < end * (1 - 1e-12)], end)
