"""Two ways to form the bag means that a rule's `bag` receives, other than from its own bag.

Bag permutation reduces variance. Most of a bag's variance comes from which patterns share it, and
stratification does not reduce that. Calling `bag` again is cheap compared with drawing a pattern,
so the patterns are regrouped across the lanes several times.

Mixed bags are needed for several clusters. Clusters are sampled one at a time, but the other
patterns of a bag may belong to any of them. So each pattern's variates also define a *surrogate*, a
pattern of a randomly drawn cluster, which replaces it in the means that the other patterns of its
bag receive.
"""

from fastar.compiler.kernel_interface import RuleFunctionTable, apply_to_lanes
from fastar.compiler.tiles import count_result_rows
from fastar.engines.field_distribution import FieldDistributions, get_distribution
from fastar.engines.sampling.batch import (
    BAG_PERMUTATION_COUNT,
    SampleBatch,
    apply_bag,
    apply_step,
    write_all_fields,
    write_batch_context,
)
from fastar.numerics.arrays import Floats
from fastar.numerics.jit.compilation import inline, routine
from fastar.numerics.jit.vector import WIDE_LANES, Vector, to_double, where
from fastar.numerics.jit.views import view_chunks, view_wide_lanes


@routine
def sum_over_bag_permutations(rule: RuleFunctionTable, batch: SampleBatch) -> None:
    """Set `batch.saved_outputs` to each pattern's sum of g over the permuted bags.

    The fields must have been written. The bags must have unit weights, since a weight belongs to a
    whole bag.
    """
    rows = rule.rows
    tiles = view_wide_lanes(batch.tiles)
    saved_outputs = view_wide_lanes(batch.saved_outputs)
    apply_to_lanes(rule.step, rule, batch.tiles, len(tiles))
    batch.saved_outputs.fill(0.0)
    # All means are computed first, since an unaligned load directly after a store is slow.
    for i in range(len(batch.result_rings)):
        for t in range(len(tiles)):
            _write_ring(batch.result_rings[i, t], tiles[t, rows.result + i])
        _compute_permuted_means(rule.L, batch.result_rings[i], batch.mean_rings[i])
    for permutation in range(BAG_PERMUTATION_COUNT):
        for i in range(len(batch.mean_rings)):
            means = batch.mean_rings[i]
            for bag in range(len(means)):
                for l in range(rule.L):
                    mean = _read_rotated(means[bag, permutation], -l * (permutation + 1))
                    tiles[bag * rule.L + l, rows.result + i] = mean
        apply_to_lanes(rule.bag, rule, batch.tiles, len(tiles))
        for t in range(len(tiles)):
            for k in range(saved_outputs.shape[1]):
                saved_outputs[t, k] += tiles[t, rows.g + k]


@inline
def _compute_permuted_means(L: int, rings: Floats, means: Floats) -> None:
    """Set `means` to the means of the results `rings` over the permuted bags.

    In permutation p = 1, 2, …, pattern l of the bag in lane w comes from lane w + l p, cyclically.
    """
    for permutation in range(BAG_PERMUTATION_COUNT):
        for bag in range(len(means)):
            total = 0.0
            for l in range(L):
                total += _read_rotated(rings[bag * L + l], l * (permutation + 1))
            _write_ring(means[bag, permutation], total * (1 / L))


@inline
def _write_ring(ring: Floats, lanes: Vector) -> None:
    """Store `lanes` twice in `ring`, so that any rotation of them is a single load."""
    view_chunks(ring, WIDE_LANES)[0] = view_chunks(ring, WIDE_LANES)[1] = lanes


@inline
def _read_rotated(ring: Floats, lanes: int) -> Vector:
    """Return the vector in `ring`, rotated so that it begins at index `lanes`."""
    return view_chunks(ring[lanes & (WIDE_LANES - 1) :], WIDE_LANES)[0]


@routine
def apply_rule_in_mixed_bags(
    rule: RuleFunctionTable, distributions: FieldDistributions, cluster: int, batch: SampleBatch
) -> None:
    """Do `apply_rule_to_batch` for `cluster`, with surrogates for the other patterns in each mean.

    `batch.cluster_uniforms` must have been drawn.
    """
    _compute_surrogate_results(rule, distributions, batch)
    write_batch_context(rule, get_distribution(distributions, cluster), batch.tiles)
    write_all_fields(get_distribution(distributions, cluster), batch.xi, batch.tiles)
    apply_step(rule, batch.tiles)
    tiles = view_wide_lanes(batch.tiles)
    surrogate_results = view_wide_lanes(batch.surrogate_results)
    for i in range(count_result_rows(rule.rows)):
        row = rule.rows.result + i
        for first in range(0, len(tiles), rule.L):
            # Prefix and suffix sums: the total less one term would leave roundoff instead of 0.
            before = 0.0
            for t in range(first, first + rule.L):
                tiles[t, row], before = tiles[t, row] + before, before + surrogate_results[t, i]
            after = 0.0
            for t in range(first + rule.L - 1, first - 1, -1):
                tiles[t, row], after = (
                    (tiles[t, row] + after) / rule.L,
                    after + surrogate_results[t, i],
                )
    apply_bag(rule, batch.tiles)


@routine
def _compute_surrogate_results(
    rule: RuleFunctionTable, distributions: FieldDistributions, batch: SampleBatch
) -> None:
    """Set `batch.surrogate_results`, selecting each cluster by the cumulative weights."""
    tiles = view_wide_lanes(batch.tiles)
    surrogate_results = view_wide_lanes(batch.surrogate_results)
    cumulative_weight = 0.0
    for cluster, weight in enumerate(distributions.weights):
        write_batch_context(rule, get_distribution(distributions, cluster), batch.tiles)
        write_all_fields(get_distribution(distributions, cluster), batch.xi, batch.tiles)
        apply_to_lanes(rule.step, rule, batch.tiles, len(tiles))
        for t in range(len(tiles)):
            is_earlier = (
                to_double(view_chunks(batch.cluster_uniforms, WIDE_LANES)[t]) < cumulative_weight
            )
            for i in range(count_result_rows(rule.rows)):
                surrogate_results[t, i] = where(
                    is_earlier, surrogate_results[t, i], tiles[t, rule.rows.result + i]
                )
        cumulative_weight += weight
