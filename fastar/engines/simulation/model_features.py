"""Code for the sphere, `d.J`, `[data]` and a rule's variables, shared by both per-pattern engines.

A kernel gets None as `features` if the model uses none of the first three. Numba then prunes every
branch under `features is not None`, so they cost such a model neither compile time nor run time.
"""

import math
from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np

from fastar.compiler.kernel_interface import (
    RuleFunctionTable,
    get_teacher_drift,
    write_cluster_weights,
)
from fastar.compiler.parameter_values import NOT_SCHEDULED
from fastar.compiler.tiles import TileRows
from fastar.engines.simulation.experiment import Experiment
from fastar.engines.simulation.kernel_config import KernelConfig
from fastar.numerics.arrays import Floats, Words
from fastar.numerics.jit.compilation import inline, routine
from fastar.numerics.jit.vector import Vector, where
from fastar.numerics.jit.views import View, gather_column
from fastar.numerics.random.streams import draw_words, word_to_uniform


class OptionalFeatures(NamedTuple):
    """The constants that a kernel needs for the sphere and for `[data]`."""

    sphere_radii: Floats  # [student]
    has_drift: bool
    transforms_patterns: bool  # whether a pattern ξ differs from its standard variates z
    deviations: Floats  # √s[cluster, block]
    # μ[cluster, teacher]; the last axis is empty if there are neither means nor spikes
    means: Floats
    spike_amplitudes: Floats  # √ω[teacher]; empty if there are no spikes

    @classmethod
    def from_experiment(cls, experiment: Experiment) -> Self:
        """Return the features of the model and the initial condition of `experiment`."""
        model, data = experiment.model, experiment.model.data
        spike_count = model.M * bool(data.spikes.any())
        return cls(
            sphere_radii=np.sqrt(experiment.start.Q.diagonal()),
            has_drift=bool(model.has_drift),
            transforms_patterns=not data.is_standard_normal,
            deviations=np.sqrt(data.variances),
            means=data.means[:, : spike_count if data.is_centred else None].copy(),
            spike_amplitudes=np.sqrt(data.spikes[:spike_count]),
        )


@routine
def update_cluster_cdf(rule: RuleFunctionTable, alpha: float, cluster_cdf: Floats) -> None:
    """Set `cluster_cdf[c, 0]` to the probability at `alpha` of all clusters before c."""
    write_cluster_weights(rule, alpha, cluster_cdf[:, 0])
    total = 0.0
    for c in range(len(cluster_cdf)):
        cluster_cdf[c, 0], total = total, total + cluster_cdf[c, 0]


@inline
def draw_clusters(
    rule: RuleFunctionTable, alpha: float, cluster_cdf: Floats, stream: Words
) -> Vector:
    """Return a random cluster index in each lane, by binary search in `cluster_cdf`.

    If the weights are scheduled, first update `cluster_cdf` to `alpha`.
    """
    if rule.schedule_table.weights != NOT_SCHEDULED:
        update_cluster_cdf(rule, alpha, cluster_cdf)
    uniform, candidate_count = word_to_uniform(draw_words(stream)), len(cluster_cdf)
    cluster = 0 * uniform
    while candidate_count > 1:
        middle = cluster + (candidate_count >> 1)
        cluster = where(uniform < gather_column(cluster_cdf, middle, 0), cluster, middle)
        candidate_count -= candidate_count >> 1
    return cluster


@inline
def compute_drift_rotation(config: KernelConfig, alpha: float) -> tuple[float, float]:
    """Return (1 − cos θ, sin θ) for the angle θ by which the teachers rotate per pattern."""
    one_minus_cosine = get_teacher_drift(config.rule, alpha) / config.N
    return one_minus_cosine, math.sqrt(one_minus_cosine * (2 - one_minus_cosine))


@routine
def mix_students(
    J: View,
    size: int,
    decay_factor: float,
    tile: View,
    first_row: int,
    inverse_N: float,
    old_column: View,
) -> None:
    """Set J = `decay_factor` J + d.J J/N in the first `size` coordinates.

    The K × K matrix d.J is in `tile` from `first_row` on. `old_column` is scratch for K entries.
    """
    K = len(J)
    for i in range(size):
        for j in range(K):
            old_column[j] = J[j, i]
        for k in range(K):
            change = 0.0
            for j in range(K):
                change += tile[first_row + k * K + j] * old_column[j]
            J[k, i] = decay_factor * old_column[k] + inverse_N * change


@inline
def sum_bag_mixing(rows: TileRows, tiles: View) -> int:
    """Sum the d.J that the rule's `bag` wrote to `tiles` into the first; return its first row."""
    for l in range(1, len(tiles)):
        for row in range(rows.g + rows.dJ, rows.known):
            tiles[0, row] += tiles[l, row]
    return rows.g + rows.dJ


@inline
def project_onto_sphere(
    J: View, size: int, radii: Floats, dot: Callable[..., Vector], dot_range: tuple[int, ...]
) -> None:
    """Rescale the first `size` coordinates of each student in `J` to its length in `radii`.

    `dot(u, v, *dot_range)` is the engine's inner product.
    """
    for k in range(len(J)):
        Q = dot(J[k], J[k], *dot_range)
        # The root and the quotient are independent, so the CPU overlaps them. In this form, a Q
        # that has overflowed gives NaN, not 0.
        scale = math.sqrt(Q) * (radii[k] / Q)
        for i in range(size):
            J[k, i] *= scale


@inline
def update_variables(variables: View, tile: View, first_row: int, inverse_N: float) -> None:
    """Add d/N to the rule's `variables`, where d is in `tile` from `first_row` on."""
    for i in range(len(variables)):
        variables[i] += tile[first_row + i] * inverse_N


@inline
def add_squares(squared_norm: Vector, variables: View) -> Vector:
    """Return `squared_norm` plus the squares of `variables`, for the divergence check."""
    for i in range(len(variables)):
        squared_norm += variables[i] * variables[i]
    return squared_norm
