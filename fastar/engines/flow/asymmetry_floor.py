"""An overlap asymmetry that decays in one stage of a schedule may grow again in a later one.

Once it is below its absolute tolerance, the time at which it would reappear is lost. So the flow
replaces it by a *floor*, the most that can be left of it, and is unresolved once that matters.
"""

import math

import numpy as np

from fastar.engines.flow.state_space import StateSpace
from fastar.model.state.packing import NO_BASE, compute_max_asymmetry
from fastar.numerics.arrays import Floats
from fastar.numerics.jit.compilation import routine

_MIN_FLOOR = 1e-297  # the error norm adds 1e-300 to its tolerances
_FLOOR_INTERVAL = 1.1  # along a ramp, the floor is applied whenever 1 + α has grown by this factor


def create_floor(space: StateSpace, y: Floats) -> Floats:
    """Return the asymmetry of `y`, scaled to the smallest that is tracked; empty if it has none."""
    layout, smallest = space.layout, max(_MIN_FLOOR, 10 * space.tolerances.asymmetry)
    if not (size := compute_max_asymmetry(layout, y)):
        return np.zeros(0)
    return np.where(layout.base_index == NO_BASE, 0.0, y / size * smallest)


@routine
def apply_floor(space: StateSpace, floor: Floats, reads_time: bool, t: float, y: Floats) -> bool:
    """Replace the asymmetry of `y` by `floor` if it is smaller, and return whether it was."""
    settings, layout = space.settings[0], space.layout
    if not len(floor) or t < settings.next_floor_alpha:
        return False
    if compute_max_asymmetry(layout, y) >= compute_max_asymmetry(layout, floor):
        return False
    for i in range(len(y)):
        if layout.base_index[i] != NO_BASE:
            y[i] = floor[i]
    settings.is_asymmetry_floored = True
    settings.next_floor_alpha = _FLOOR_INTERVAL * (1 + t) - 1 if reads_time else math.inf
    return True


@routine
def has_floor_grown(space: StateSpace, floor: Floats, y: Floats) -> bool:
    """Return whether an asymmetry that `floor` replaced has since grown beyond the tolerance."""
    if not space.settings[0].is_asymmetry_floored:
        return False
    negligible = max(space.tolerances.relative, 10 * compute_max_asymmetry(space.layout, floor))
    return compute_max_asymmetry(space.layout, y) > negligible
