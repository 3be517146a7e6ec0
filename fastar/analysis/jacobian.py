"""Finite-difference Jacobians of any function of the state and the parameters.

A stencil lists the points at which to evaluate the function, and turns those values into
derivatives. The caller evaluates them, one by one or in a batch. At a boundary, of the possible
states or of a parameter's range, all points of a stencil lie on the inner side.
"""

from typing import NamedTuple

import numpy as np

from fastar.analysis.coordinates import Coordinates
from fastar.model.state import State
from fastar.numerics.arrays import Floats, Integers

_ROUNDOFF = 1e-15  # relative, of a function's value: a few ulps
_MAX_STEP = 0.2  # relative; the truncation error of a central difference is then about 1%


class StepSizes(NamedTuple):
    """The steps of a finite difference, relative to the scale of the entry that they move."""

    boundary: float  # in `across`, where it is singular; the error is of first order in this
    interior: float  # elsewhere; the error is of second order in this


class StateStencil:
    """Central differences along `coordinates`, at each of `states` (one leading axis).

    A student's scale is its *width*, the length of its part outside the teachers' span: the rates
    of a nearly perfect student vary on that scale. Widths below `min_width` count as that. Steps
    are lengthened where roundoff, or the `resolution` of squared angles, would dominate them.

    A state is possible if `across` is positive semidefinite. Near that boundary the steps shrink
    to `step_sizes.boundary`, and then the centre moves inward by up to two steps.
    """

    def __init__(
        self,
        coordinates: Coordinates,
        states: State,
        variable_scales: Floats,
        step_sizes: StepSizes,
        resolution: float,
        min_width: float = 0.0,
    ) -> None:
        centres, steps = _choose_steps(states, variable_scales, step_sizes, resolution, min_width)
        self.steps = coordinates.average_scales(steps)  # [state, coordinate]
        self._displacements = _choose_displacements(
            coordinates, centres, self.steps, step_sizes.interior
        )
        offsets = coordinates.expand(np.stack([self._displacements, -self._displacements], axis=2))
        self.points = State(  # [state, displacement, sign], flattened
            *(
                (centre[:, None, None] + offset).reshape(2 * self.steps.size, *centre.shape[1:])
                for centre, offset in zip(centres, offsets, strict=True)
            )
        )

    def differentiate(self, values: Floats, nan_as_zero: bool = False) -> Floats:
        """Return the Jacobians [state, output, coordinate] from `values[point, output]`.

        With `nan_as_zero`, a difference that is not a number counts as 0.
        """
        pairs = values.reshape(*self.steps.shape, 2, -1)
        differences = (pairs[:, :, 0] - pairs[:, :, 1]) / 2
        if nan_as_zero:
            differences = np.nan_to_num(differences)
        return np.linalg.solve(self._displacements, differences).astype(np.float64).mT


class ParameterStencil:
    """Three-point differences in each row of `values[parameter, piece]`, within [`low`, `high`].

    One point moves all pieces of a parameter by their `steps`. That suffices, because the rates at
    any α depend only on the piece in force.
    """

    def __init__(self, values: Floats, steps: Floats, low: Floats, high: Floats) -> None:
        self._steps = steps = np.minimum(steps, (high - low) / 2)
        centres = values.clip(low + steps, high - steps)
        self._offsets = values - centres
        self.points = [
            np.where(is_moved, (centres + side * steps).clip(low, high), values)
            for is_moved in np.eye(len(values), dtype=bool)[..., None]
            for side in (-1, 0, 1)
        ]

    def differentiate(self, values: Floats, pieces: Integers) -> Floats:
        """Return the first and second derivatives, as [order, state, output, parameter].

        They are those of the parabola through `values[point, state, output]`. `pieces[state]` is
        the index of the piece in force.
        """
        lower, centre, upper = (np.moveaxis(values[i::3], 0, -1) for i in range(3))
        steps, offsets = self._steps.T[pieces, None], self._offsets.T[pieces, None]
        second = (upper - 2 * centre + lower) / steps**2
        return np.array([(upper - lower) / (2 * steps) + second * offsets, second])


def _choose_steps(
    states: State, variable_scales: Floats, sizes: StepSizes, resolution: float, min_width: float
) -> tuple[State, State]:
    """Return the centres of the stencils, and a step for each of their entries."""
    along, across, variables = states
    squared_widths = across.diagonal(axis1=-2, axis2=-1)
    Q = np.square(along).sum(axis=-1) + squared_widths
    Q = np.maximum(Q, 1e-12 * Q.max(axis=(1, 2), keepdims=True) + 1e-100)  # for a zero student
    # This floor keeps each term of `roundoff` below a tenth.
    floor = np.maximum((100 * resolution + 100 * _ROUNDOFF**2) * Q, min_width**2)
    widths = np.sqrt(np.maximum(squared_widths, floor))
    roundoff = (resolution * Q / widths**2 + _ROUNDOFF * np.sqrt(Q) / widths).max(axis=-1)
    # The cube root balances roundoff / step against the truncation error, step².
    step = np.cbrt(roundoff).clip(sizes.interior, _MAX_STEP)
    scales = widths[..., :, None] * widths[..., None, :]
    # A basis vector has Frobenius norm 1, so a step changes no eigenvalue by more than its length.
    margin = np.linalg.eigvalsh(across / scales)[..., 0]
    across_step = (margin / 4).clip(step * sizes.boundary / sizes.interior, step)
    shift = np.maximum(2 * across_step - margin, 0)[..., None, None] * np.eye(across.shape[-1])
    steps = State(
        np.broadcast_to((step[..., None] * widths)[..., None], along.shape),
        across_step[..., None, None] * scales,
        step.min(axis=1, keepdims=True) * variable_scales,
    )
    return State(along, across + shift * scales, variables), steps


def _choose_displacements(
    coordinates: Coordinates, centres: State, steps: Floats, growth: float
) -> Floats:
    """Return independent displacements [state, displacement, coordinate], mostly along one axis.

    The `steps` that resolve a nearly perfect student's angles are too short to resolve the effect
    of its length. One of its displacements therefore scales `along` by 1 + `growth`, if that is
    longer.
    """
    points, indices = coordinates.project(*centres), np.arange(len(steps))
    displacements = steps[..., None] * np.eye(coordinates.size)
    for mask in coordinates.student_masks:
        radial = growth * points * mask
        largest = np.abs(radial).argmax(axis=1)
        is_longer = np.abs(radial[indices, largest]) > steps[indices, largest]
        displacements[indices[is_longer], largest[is_longer]] = radial[is_longer]
    return displacements
