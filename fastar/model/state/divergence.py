"""The threshold on the size of a state above which a run counts as diverged."""

from typing import NamedTuple

import numpy as np

from fastar.model import Model
from fastar.model.state.start import Start
from fastar.numerics.jit.compilation import inline

# Bounded steps give at most Q ~ α². Exceeding that by this factor counts as divergence.
_DIVERGENCE_FACTOR = 1e20
# An entry of T or a squared parameter above this raises the threshold in proportion.
_REFERENCE_SCALE = 1e6


class DivergenceThreshold(NamedTuple):
    """The upper limit `offset` + `growth` α² on Σ Q_kk plus the squares of the variables."""

    offset: float
    growth: float


def build_divergence_threshold(model: Model, start: Start) -> DivergenceThreshold:
    """Return the threshold for the scales of `model` and the size of `start`."""
    scheduled = (schedule.values for schedule in model.schedules.values())
    values = np.abs(
        np.concatenate([[0.0], *model.parameter_values.values(), *scheduled], axis=None)
    )
    max_square = min(values[values < np.inf].max(), 1e75) ** 2
    scale = (
        model.data.max_variance_factor
        * max(_REFERENCE_SCALE, model.teachers.T.max(), max_square)
        / _REFERENCE_SCALE
    )
    return DivergenceThreshold(
        float(_DIVERGENCE_FACTOR * (scale + start.size)), float(_DIVERGENCE_FACTOR * scale)
    )


@inline
def evaluate_divergence_threshold(threshold: DivergenceThreshold, alpha: float) -> float:
    """Return the value of `threshold` at `alpha`."""
    return threshold.offset + threshold.growth * (alpha * alpha)
