"""Conversion between a `State` and the vector y that the ODE solver integrates.

y holds a logarithmic scale s, then along / eˢ and across / e²ˢ, and then the variables. It has one
component for each class of entries that a symmetry keeps equal. While s tracks the students'
length, growth as Q ~ α² is linear in log time.
"""

import math
from typing import NamedTuple

import numpy as np

from fastar.model.state.state import State
from fastar.numerics.arrays import Floats, Integers
from fastar.numerics.jit.compilation import inline, routine

SCALE_INDEX = 0  # the index of s in y
NO_BASE = -1  # in `StateLayout.base_index`: the component holds its entry directly


class StateLayout(NamedTuple):
    """The index in y of each entry of `along`, `across` and `variables`, and how y is scaled."""

    along: Integers
    across: Integers
    variables: Integers
    # The remaining arrays have one element for each component of y.
    # A component with a base stores its difference from that component. A student's overlaps with
    # exchangeable teachers are stored so, since their asymmetry can be smaller than their roundoff.
    base_index: Integers
    scale_power: Integers  # the power of eˢ by which the component is divided
    student_indices: Integers  # [component, 2]: the `scale_power` students of one of its entries
    inverse_multiplicity: Floats  # 1 / the number of entries that share the component


def pack_state(layout: StateLayout, state: State) -> Floats:
    """Return the vector y of `state`, with s = 0."""
    y = np.zeros(len(layout.inverse_multiplicity))
    y[layout.along], y[layout.across], y[layout.variables] = state
    return y - np.where(layout.base_index == NO_BASE, 0.0, y[layout.base_index])


@inline
def get_packed_entry(layout: StateLayout, y: Floats, index: int | np.integer) -> float:
    """Return `y[index]` plus its base, if it has one. The result is still scaled by s."""
    return y[index] + (0.0 if layout.base_index[index] == NO_BASE else y[layout.base_index[index]])


@routine
def unpack_state(layout: StateLayout, y: Floats, state: State) -> None:
    """Set `state` from the vector `y`."""
    scale = math.exp(y[SCALE_INDEX])
    for i, index in enumerate(layout.along.flat):
        state.along.flat[i] = scale * get_packed_entry(layout, y, index)
    for i, index in enumerate(layout.across.flat):
        state.across.flat[i] = scale * scale * y[index]
    for i, index in enumerate(layout.variables):
        state.variables[i] = y[index]


@routine
def pack_rates(layout: StateLayout, rates: State, y: Floats, ds: float, out: Floats) -> None:
    """Set `out` to dy/dα at `y`, given the state's `rates` and `ds` = ds/dα.

    The rates of entries that share a component are averaged.
    """
    factor = math.exp(-y[SCALE_INDEX])
    for i in range(len(out)):
        out[i] = 0.0
    for i, index in enumerate(layout.along.flat):
        out[index] += rates.along.flat[i] * factor
    for i, index in enumerate(layout.across.flat):
        out[index] += rates.across.flat[i] * factor * factor
    for i, index in enumerate(layout.variables):
        out[index] += rates.variables[i]
    for i in range(len(out)):
        out[i] *= layout.inverse_multiplicity[i]
    for i in range(len(out)):
        if layout.base_index[i] != NO_BASE:
            out[i] -= out[layout.base_index[i]]
    for i in range(len(out)):
        out[i] -= layout.scale_power[i] * ds * y[i]
    out[SCALE_INDEX] = ds


@routine
def rescale_packed_state(layout: StateLayout, y: Floats, s: float) -> None:
    """Change the scale of `y` to `s` in place, so that it represents the same state."""
    factor = math.exp(y[SCALE_INDEX] - s)
    for i in range(len(y)):
        for _ in range(layout.scale_power[i]):
            y[i] *= factor
    y[SCALE_INDEX] = s


@routine
def compute_max_asymmetry(layout: StateLayout, y: Floats) -> float:
    """Return the largest difference in `y` between overlaps with exchangeable teachers."""
    asymmetry = 0.0
    for i in range(len(y)):
        if layout.base_index[i] != NO_BASE:
            asymmetry = max(asymmetry, abs(y[i]))
    return asymmetry
