"""Evaluates a rule on fixed patterns, to detect properties that its averages do not show."""

import numpy as np

from fastar.compiler import BoundRule
from fastar.compiler.kernel_interface import RuleFunctionTable
from fastar.compiler.tiles import count_step_rows
from fastar.engines.field_distribution import create_distributions, update_distributions_from_python
from fastar.engines.sampling.batch import apply_rule
from fastar.model.state.coordinates import Students, count_coordinates
from fastar.numerics.arrays import Floats
from fastar.numerics.jit.compilation import kernel
from fastar.numerics.jit.vector import WIDE_LANES, where
from fastar.numerics.jit.vector_math import sum_lanes
from fastar.numerics.jit.views import view_wide_lanes

_MAX_BAG_LENGTH = 4  # a shorter bag reaches the same means, and the extreme ones more often


class RuleProbe:
    """The rule `bound` on about `tile_count` tiles of fixed patterns.

    Half of the patterns are atypical: they are large, and one of their fields is shrunk towards its
    sign change.
    """

    def __init__(self, bound: BoundRule, tile_count: int) -> None:
        model, rule = bound.model, bound.get_function_table("step", "bag", width=WIDE_LANES)
        self._rule = rule._replace(L=min(rule.L, _MAX_BAG_LENGTH))
        self._distributions = create_distributions(model, rule, model.teachers.observed_vectors)
        tile_count = max(tile_count, model.data.cluster_count)
        rng, count = np.random.default_rng(0), tile_count - tile_count % self._rule.L
        shape = count, 1, WIDE_LANES
        is_rare = rng.random(shape) < 0.5
        self._xi = rng.standard_normal((count, count_coordinates(model), WIDE_LANES))
        self._xi *= np.where(is_rare, rng.uniform(1, 3, shape), 1)
        self._shrunk_field = rng.integers(model.K + model.M, size=shape)
        self._shrink_factor = np.where(is_rare, 10 ** -(11 * rng.random(shape) ** 2), 1)
        self._weights = rng.uniform(1, 2, (count, count_step_rows(rule.rows), WIDE_LANES))
        self._tiles = np.zeros((count, rule.rows.total, WIDE_LANES))
        normal = self._tiles[:, rule.rows.normal :][:, : rule.normals]
        uniform = self._tiles[:, rule.rows.uniform :][:, : rule.uniforms]
        normal[...] = rng.standard_normal(normal.shape) * np.where(is_rare, 2, 1)
        extreme_uniform = abs(
            rng.integers(2, size=uniform.shape) - 2 ** rng.uniform(-23, 0, uniform.shape)
        )
        uniform[...] = np.where(is_rare, extreme_uniform, rng.random(uniform.shape))
        self._tiles[:, rule.rows.position] = np.arange(count)[:, None] % model.L
        self._cluster_keys = rng.permutation(count * WIDE_LANES).reshape(shape)

    def compute_steps(self, students: Students, alpha: float) -> tuple[Floats, Floats]:
        """Return the students' fields and the steps, F and then d, each as [pattern, :]."""
        self.compute_checksums(students, np.array([alpha]), skip_absent_clusters=True)
        rows = self._rule.rows
        patterns = self._tiles.mT.reshape(-1, rows.total)
        return patterns[:, : rows.y], patterns[:, rows.f : rows.g]

    def compute_checksums(
        self, students: Students, alphas: Floats, skip_absent_clusters: bool = False
    ) -> Floats:
        """Return for each of `alphas` a weighted sum of all steps, which changes if any step does.

        With `skip_absent_clusters`, no pattern comes from a cluster whose weight is 0 at the first
        α.
        """
        distributions, rows, out = self._distributions, self._rule.rows, np.empty(len(alphas))
        update_distributions_from_python(self._rule, distributions, students, alphas[0])
        cluster_count = np.flatnonzero(distributions.weights + (not skip_absent_clusters)).tolist()
        for i, c in enumerate(cluster_count):
            is_selected = self._cluster_keys % len(cluster_count) == i
            np.copyto(self._tiles[:, : rows.f], self._compute_fields(c), where=is_selected)
            np.copyto(
                self._tiles[:, rows.alpha :],
                distributions.lanes[c, rows.alpha :, None],
                where=is_selected,
            )
        _compute_checksums(self._rule, alphas, self._tiles, self._weights, out)
        return out

    def _compute_fields(self, cluster: int) -> Floats:
        """Return [tile, field, lane], with all patterns taken to be of `cluster`."""
        vectors = np.vstack([self._distributions.J[cluster], self._distributions.B[cluster]])
        covariance = vectors @ vectors.T
        fields = vectors @ self._xi + self._distributions.means[cluster, :, None]
        # Shrink one field by moving the pattern along its vector, so the fields stay consistent.
        regression = covariance / np.maximum(covariance.diagonal()[:, None], 1e-300)
        removed = (1 - self._shrink_factor) * np.take_along_axis(fields, self._shrunk_field, axis=1)
        return fields - regression[self._shrunk_field[:, 0]].transpose(0, 2, 1) * removed


def perturb_students(students: Students, T: Floats, one_sided: bool = False) -> Students:
    """Return `students` moved to a general position, by a fixed offset of comparable size.

    The teachers' overlaps `T` set the scale if the students are zero. With `one_sided`, all offsets
    are positive.
    """
    (J, variables), rng = students, np.random.default_rng(0)
    size = np.square(J).sum(axis=(0, 2)).max() or T.max()
    offsets = rng.standard_normal(J.shape) * (size / len(J)) ** 0.5 / 4
    changes = rng.uniform(0.1, 0.3, len(variables)) * np.where(variables, variables, 1)
    return Students(J + (np.abs(offsets) if one_sided else offsets), variables + changes)


@kernel
def _compute_checksums(
    rule: RuleFunctionTable, alphas: Floats, tiles: Floats, weights: Floats, out: Floats
) -> None:
    """Set `out` to the sum of the finite steps times `weights`, for each of `alphas`."""
    for i in range(len(alphas)):
        for t in range(len(tiles)):
            view_wide_lanes(tiles)[t, rule.rows.alpha] = alphas[i]
        apply_rule(rule, tiles)
        total = 0.0
        for t in range(len(tiles)):
            for k in range(weights.shape[1]):
                F = view_wide_lanes(tiles)[t, rule.rows.f + k]
                total += view_wide_lanes(weights)[t, k] * where(abs(F) < 1e300, F, 0.0)
        out[i] = sum_lanes(total)
