"""The data that a replica keeps between steps, as views of one row of floats."""

import math
from itertools import accumulate
from typing import Any, NamedTuple, Self

import numpy as np

from fastar.engines.diffusion.local_flow import count_chart_coordinates
from fastar.engines.diffusion.propagator import combine_matrices
from fastar.engines.sampling.plan import IMPORTANCE_REASONS
from fastar.model import Model
from fastar.model.state import State, Students
from fastar.numerics.arrays import Floats
from fastar.numerics.jit.compilation import routine
from fastar.numerics.jit.memory import copy_array, copy_vectors, round_up
from fastar.numerics.jit.vector import LANES

_INITIAL_STEP_SIZE = 1e-2  # only a guess, which the error control corrects
# The floor of a variable's scale, relative to its recent magnitude. Without it, a variable that
# passes through 0 would have no scale. Tuned.
_MIN_SCALE_FRACTION = 1e-4
# The mean over 16 steps of 256 bags gives a variance to √(2/4096) = 2%. Steps are pooled while the
# noise intensity changes by no more than about that.
_MAX_INTENSITY_CHANGE, _MAX_POOLED_STEPS = 0.03, 16

_SCALARS = np.dtype(
    (
        np.record,
        [
            ("alpha", "f8"),
            ("h", "f8"),  # the next step size to try
            ("step_count", "f8"),  # steps begun; selects the random streams
            ("stiffness", "f8"),  # an estimate of the flow's fastest rate
            ("pooled_count", "f8"),  # steps averaged in `pooled_covariance`
            ("part_count", "f8"),  # parts of a sampled flow's bags that an average uses
            ("shortfall_count", "f8"),  # steps for which all parts were too few
        ],
    )
)


class ReplicaState(NamedTuple):
    """One replica. All other fields are views of `row`, so copying that saves the replica."""

    row: Floats
    scalars: Any  # one `_SCALARS` record
    state: State
    spread: Floats  # the recent noise's standard deviation in each chart coordinate
    scales: Floats  # of the variables
    magnitudes: Floats  # of the variables: a slowly decaying maximum
    width_ratios: Floats  # of the covariance estimator's sampling plans
    pooled_covariance: Floats  # the mean covariance rate while the state is stationary
    intensities: Floats  # of the noise, when pooling began

    @classmethod
    def zeros(cls, model: Model, *leading: int) -> Self:
        """Return zeroed replica states of `model`, with `leading` axes."""
        state_shapes = [part.shape for part in State.zeros(model)]
        size = count_chart_coordinates(model)
        ratios_shape = (model.data.cluster_count, len(IMPORTANCE_REASONS))
        matrix_shape, variables_shape = (size, round_up(size, LANES)), (model.variable_count,)
        scalars_shape = (_SCALARS.itemsize // 8,)
        shapes = (
            scalars_shape,
            *state_shapes,
            (size,),
            variables_shape,
            variables_shape,
            ratios_shape,
            matrix_shape,
            (model.K,),
        )
        *ends, row_size = accumulate(map(math.prod, shapes))
        row = np.zeros((*leading, row_size))
        scalars, *parts = (
            part.reshape(*leading, *shape)
            for part, shape in zip(np.split(row, ends, axis=-1), shapes, strict=True)
        )
        return cls(row, scalars.view(_SCALARS), State(*parts[:3]), *parts[3:])


def build_initial_rows(model: Model, start: Students) -> Floats:
    """Return the row of a `ReplicaState` for each replica of `start`."""
    replica_states, variables = ReplicaState.zeros(model, *start.shape), start.variables
    for part, value in zip(replica_states.state, State.from_students(start, model), strict=True):
        part[...] = value
    replica_states.scales[...] = replica_states.magnitudes[...] = np.where(
        variables, abs(variables), 1.0
    )
    replica_states.scalars["h"], replica_states.scalars["part_count"] = _INITIAL_STEP_SIZE, 1
    return replica_states.row


@routine
def rescale_variables(replica_state: ReplicaState, N: float, decay: float) -> None:
    """Update the variables' scales, and convert the stored noise statistics to them.

    A variable that fluctuates around 0 gets the scale of its noise. `decay` multiplies the
    remembered magnitudes.
    """
    offset = len(replica_state.spread) - len(replica_state.scales)
    for i, value in enumerate(replica_state.state.variables):
        size = max(
            abs(value), math.sqrt(N) * replica_state.spread[offset + i] * replica_state.scales[i]
        )
        if size > _MIN_SCALE_FRACTION * replica_state.magnitudes[i]:
            replica_state.magnitudes[i] = max(size, decay * replica_state.magnitudes[i])
        scale = max(size, _MIN_SCALE_FRACTION * replica_state.magnitudes[i])
        factor, replica_state.scales[i] = replica_state.scales[i] / scale, scale
        replica_state.spread[offset + i] *= factor
        for j in range(len(replica_state.spread)):
            replica_state.pooled_covariance[offset + i, j] *= factor
            replica_state.pooled_covariance[j, offset + i] *= factor


@routine
def pool_covariance(
    replica_state: ReplicaState, intensities: Floats, start_rate: Floats, end_rate: Floats
) -> None:
    """Replace `start_rate` and `end_rate` by a running mean, while `intensities` are constant.

    After a long step, the state depends only on that step's noise. The sampling error of a
    covariance from few bags would then give the state heavy tails.
    """
    scalars = replica_state.scalars[0]
    for k, intensity in enumerate(intensities):
        if not abs(intensity - replica_state.intensities[k]) < _MAX_INTENSITY_CHANGE * intensity:
            scalars.pooled_count = 0
    if not scalars.pooled_count:
        copy_array(intensities, replica_state.intensities)
        copy_vectors(end_rate, replica_state.pooled_covariance)
    scalars.pooled_count = min(scalars.pooled_count + 1, _MAX_POOLED_STEPS)
    if scalars.pooled_count > 1:
        combine_matrices(
            1 - 1 / scalars.pooled_count,
            replica_state.pooled_covariance,
            1 / scalars.pooled_count,
            end_rate,
            replica_state.pooled_covariance,
        )
        copy_vectors(replica_state.pooled_covariance, start_rate)
        copy_vectors(replica_state.pooled_covariance, end_rate)
