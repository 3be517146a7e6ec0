"""Sampled means of a rule's per-pattern functions, against which its formulas are checked.

The lanes of a sample are independent of each other, so their spread gives its standard error.
"""

import numpy as np

from fastar.compiler.signatures import SIGNATURES
from fastar.compiler.validation.inputs import (
    count_draws_per_pattern,
    get_teacher_vectors,
    make_tiles,
    write_teacher_rows,
)
from fastar.compiler.validation.rule_instance import RuleInstance
from fastar.model.state import Students
from fastar.numerics.arrays import Floats, Integers
from fastar.numerics.jit.vector import WIDE_LANES

_TAIL_SCALES = np.array([1.5, 2.0, 3.0, 4.0])  # the factors of importance sampling
_SCALED_PATTERNS_PER_BAG = 0.25  # on average


class BagSample:
    """Bags of patterns at each of `states`, as tiles for the functions `roles`.

    Each state has an entry of `alpha` and of `clusters`. A `seed` other than 0 also turns on
    importance sampling of the tails.
    """

    def __init__(
        self,
        instance: RuleInstance,
        roles: tuple[str, ...],
        states: Students,
        alpha: Floats,
        clusters: Integers,
        bags_per_lane: int,
        seed: int,
    ) -> None:
        J = np.ascontiguousarray(states.J[:, 0])
        model, rng, size = instance.model, np.random.default_rng(seed), J.shape[2]
        self.roles, self.J = roles, J
        self.B, self._teachers = get_teacher_vectors(roles[0], model), model.teachers
        self._L = instance.get_bag_length(roles)
        self.bag_count = bags_per_lane * WIDE_LANES  # at each state
        self.pattern_count = self.bag_count * self._L
        draws = _draw_quasirandom_normals(
            bags_per_lane, self._L, count_draws_per_pattern(model, size), rng
        )
        self._weights = (
            _apply_importance_sampling(draws, rng).reshape(-1, 1, 1, WIDE_LANES) if seed else None
        )
        draws = draws.reshape(1, bags_per_lane * self._L, -1, WIDE_LANES)
        context = alpha[:, None, None], clusters[:, None, None]
        self.tiles = make_tiles(instance, roles[0], states, *context, draws)
        self._xi = draws[0, :, :size].copy()

    def compute_means(self, instance: RuleInstance) -> list[Floats]:
        """Return the means in each lane, as tables [state, group, k, column, lane].

        The first table has one group: the students' steps F, with the columns ⟨F_k ξ_c⟩, or the
        error, with its mean. A second table has a group for each entry of d, with its mean. The
        last columns of every group hold its second moments ⟨F_k F_j⟩.
        """
        if (model := instance.model).teachers is not self._teachers:  # as in a sweep of T
            self.B[:], self._teachers = get_teacher_vectors(self.roles[0], model), model.teachers
            write_teacher_rows(instance, self.B, self.J, self._xi, self.tiles)
        outputs, ones = self._compute_outputs(instance), np.ones_like(self._xi[:, :1])
        if self.roles == ("error",):
            return [self._compute_moments(outputs[:, :, None], ones)]
        F, d = np.split(outputs, [model.K], axis=2)
        tables = [self._compute_moments(F[:, :, None], self._xi)]
        return [*tables, self._compute_moments(d[:, :, :, None], ones)] if d.size else tables

    def _compute_moments(self, F: Floats, factors: Floats) -> Floats:
        """Return the means over tiles of `F` times `factors`, and then of `F` times `F`."""
        weighted = F if self._weights is None else F * self._weights
        first = np.einsum("stgkw,tcw->sgkcw", weighted, factors)
        second = np.einsum("stgkw,stgjw->sgkjw", weighted, F)
        return np.concatenate([first, second], axis=3) / F.shape[1]

    def _compute_outputs(self, instance: RuleInstance) -> Floats:
        """Run the functions, and return the error or the steps as [state, tile, entry, lane]."""
        rows, tiles, role = instance.shape.rows, self.tiles, self.roles[0]
        instance.apply_to_tiles(role, tiles)
        if role == "error":
            return tiles[:, :, rows.result, None]
        F = tiles[:, :, rows.get_output_slice(SIGNATURES[role].output_rows)]
        if "bag" not in self.roles:
            return F
        results = tiles.reshape(-1, self._L, *tiles.shape[2:])[:, :, rows.result : rows.normal]
        results[:] = results.sum(axis=1, keepdims=True) / self._L
        instance.apply_to_tiles("bag", tiles)
        return F + tiles[:, :, rows.get_output_slice("g")]


def _draw_quasirandom_normals(
    bags_per_lane: int, L: int, size: int, rng: np.random.Generator
) -> Floats:
    """Return standard normal variates [bag, pattern, `size`, lane].

    Each lane is a randomly shifted Kronecker sequence, which covers a few dimensions far more
    evenly than independent points do.
    """
    even_size = size + size % 2
    primes = [n for n in range(2, 60) if all(n % divisor for divisor in range(2, n))]
    strides = np.append(np.sqrt(primes), rng.random(even_size))[:even_size, None]
    # Shuffling makes the patterns of a bag independent.
    order = rng.permuted(
        np.tile(np.arange(bags_per_lane)[:, None, None, None], (1, L, 1, WIDE_LANES)), axis=0
    )
    points = (order * strides + rng.random((L, even_size, WIDE_LANES))) % 1
    # The Box-Muller transform, since importing SciPy's quantile function takes longer than a check.
    radius, angle = np.sqrt(-2 * np.log1p(-points[:, :, ::2])), 2 * np.pi * points[:, :, 1::2]
    pairs = np.stack([radius * np.cos(angle), radius * np.sin(angle)], axis=3)
    return pairs.reshape(points.shape)[:, :, :size]


def _apply_importance_sampling(draws: Floats, rng: np.random.Generator) -> Floats:
    """Scale random patterns of `draws` up in place, and return the weights that remove the bias.

    Otherwise a correct formula would be rejected for including an event too rare to be sampled.
    """
    bags_per_lane, L, size, lane_count = draws.shape
    probability, shape = _SCALED_PATTERNS_PER_BAG / L, (bags_per_lane, L, 1, lane_count)
    draws *= np.where(rng.random(shape) < probability, rng.choice(_TAIL_SCALES, shape), 1.0)
    squares = np.square(draws).sum(axis=2)[..., None]
    ratios = np.exp(squares * (1 - _TAIL_SCALES**-2) / 2 - size * np.log(_TAIL_SCALES))
    weights = 1 / (1 - probability + probability * ratios.mean(axis=-1))
    return weights.prod(axis=1, keepdims=True).repeat(L, axis=1)
