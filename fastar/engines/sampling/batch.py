"""Draws batches of bags from scrambled Sobol points, and applies a rule to them.

One point gives all variates of one bag, in this order: a uniform that selects the component for
importance sampling; for each pattern, its coordinates and the rule's normals; for each pattern, the
rule's uniforms. Dimensions beyond `MAX_SOBOL_DIMENSIONS` are pseudorandom.
"""

from typing import NamedTuple

import numpy as np

from fastar.compiler.kernel_interface import (
    FieldDistribution,
    RuleFunctionTable,
    apply_to_lanes,
    broadcast_bag_mean,
    write_noise,
)
from fastar.compiler.tiles import count_result_rows, count_step_rows, propagate_nan
from fastar.model import Model
from fastar.model.state.coordinates import count_coordinates
from fastar.numerics.arrays import Floats, Singles, Words
from fastar.numerics.cancellation import CancellationFlag
from fastar.numerics.jit.compilation import inline, routine
from fastar.numerics.jit.memory import PerThread, allocate_per_thread, round_up
from fastar.numerics.jit.vector import LANES, WIDE_LANES, reinterpret
from fastar.numerics.jit.views import view_chunks, view_wide_lanes
from fastar.numerics.random.sobol import (
    MAX_SOBOL_DIMENSIONS,
    SobolPoints,
    create_sobol_points,
    scramble_coordinate,
)
from fastar.numerics.random.streams import STREAM_SHAPE, fill_bits, seed_stream
from fastar.numerics.random.variates import UNIFORM_CHUNK_SIZE, bits_to_uniform, transform_to_normal

_MIN_TILES_PER_BATCH = 4  # few enough to stay in the L1 cache
_MIN_BAGS_PER_CLUSTER = 1024  # the standard error of their mean is 3% of the standard deviation
PILOT_BAG_COUNT = 256  # measures the pilot's threshold for rare outputs, 6% of the bags, to 25%
# The further groupings of a batch's patterns in `bag_means`. They reduce the variance due to the
# composition of a bag by up to a factor 8. It must be less than `WIDE_LANES`.
BAG_PERMUTATION_COUNT = 7


class SampleSource(NamedTuple):
    """A rule and its sample points. The outputs are its steps, or without `step` its error."""

    rule: RuleFunctionTable
    output_count: int  # for each pattern
    coordinate_count: int
    frame_size: int  # the number of leading coordinates that span the tracked teachers
    points: SobolPoints
    batch_count: int  # for each cluster
    seed: int
    cancellation: CancellationFlag  # loops over batches end once it is set, with invalid sums


class SampleBatch(NamedTuple):
    """The scratch arrays of one thread.

    Each lane holds one or more bags, and pattern l of a bag is in tile `bag * L + l`. The last axis
    of an array is the lane, unless stated otherwise.
    """

    stream: Words
    scramble_keys: Singles  # [dimension]: the bits of the scramble
    variates: Singles  # [bag, dimension and lane]
    scratch: Singles
    xi: Floats  # [tile, coordinate]: the patterns
    weights: Floats  # [bag]: the importance weights
    tiles: Floats  # [tile, row]
    saved_outputs: Floats  # [tile, output]: preserved across a later call of the rule
    # For `bag_means`:
    result_rings: Floats  # [result, tile]: the return values of `step`
    mean_rings: Floats  # [result, bag, permutation]: their means over the permuted bags
    cluster_uniforms: Singles  # [tile]: selects the cluster of each pattern's surrogate
    surrogate_results: Floats  # [tile, result]: the return values of `step` for the surrogates
    # The caller's accumulators:
    moment_sums: Floats  # [k, :]: F_k ξ_c for each coordinate c, then F_k F_j for each student j
    step_sums: Floats  # [output]


def _count_bags_per_lane(L: int) -> int:
    return max(_MIN_TILES_PER_BATCH // L, 1)


def count_batches(bag_count: int, L: int) -> int:
    """Return the number of batches for `bag_count` bags of `L` patterns.

    It is rounded up to 2ⁿ or 3·2ⁿ, since Sobol points are stratified only in such numbers.
    """
    count = -(-bag_count // (_count_bags_per_lane(L) * WIDE_LANES))
    unit = 2 ** max(count.bit_length() - 2, 0)
    return -(-count // unit) * unit


def _count_dimensions(rule: RuleFunctionTable, coordinate_count: int) -> int:
    """Return the number of variates of one bag."""
    return 1 + rule.L * (coordinate_count + rule.normals + rule.uniforms)


def count_bags_per_cluster(model: Model, bag_count: int) -> int:
    """Return each cluster's share of `bag_count`. It is equal, whatever the cluster's weight."""
    return max(bag_count // model.data.cluster_count, min(bag_count, _MIN_BAGS_PER_CLUSTER))


def create_sample_source(
    model: Model,
    rule: RuleFunctionTable,
    bag_count: int,
    seed: int,
    cancellation: CancellationFlag | None = None,
) -> SampleSource:
    """Return a source of at least `bag_count` bags for `rule`, over all clusters of `model`."""
    output_count, coordinate_count = count_step_rows(rule.rows), count_coordinates(model)
    if not rule.step:
        rule, output_count = rule._replace(L=1, normals=0, uniforms=0), 1
    batch_count = count_batches(count_bags_per_cluster(model, bag_count), rule.L)
    # The second number covers the longest pilot run.
    count = max(batch_count * _count_bags_per_lane(rule.L) * WIDE_LANES, 8 * PILOT_BAG_COUNT)
    points = create_sobol_points(_count_dimensions(rule, coordinate_count), count)
    frame_size, cancellation = len(model.teachers.T), cancellation or CancellationFlag.create()
    return SampleSource(
        rule, output_count, coordinate_count, frame_size, points, batch_count, seed, cancellation
    )


def create_sample_batches(source: SampleSource, threads: int) -> PerThread:
    """Return a `SampleBatch` for `source` for each of `threads`."""
    rule, coordinate_count = source.rule, source.coordinate_count
    bag_count = _count_bags_per_lane(rule.L)
    K, result_count = rule.rows.y, count_result_rows(rule.rows)
    return allocate_per_thread(
        threads,
        SampleBatch,
        stream=(STREAM_SHAPE, np.uint64),
        scramble_keys=((MAX_SOBOL_DIMENSIONS,), np.float32),
        variates=((bag_count, _count_dimensions(rule, coordinate_count) * WIDE_LANES), np.float32),
        scratch=(((coordinate_count + rule.normals) * WIDE_LANES,), np.float32),
        xi=((bag_count * rule.L, coordinate_count, WIDE_LANES), np.float64),
        weights=((bag_count, WIDE_LANES), np.float64),
        tiles=((bag_count * rule.L, rule.rows.total, WIDE_LANES), np.float64),
        saved_outputs=((bag_count * rule.L, source.output_count, WIDE_LANES), np.float64),
        result_rings=((result_count, bag_count * rule.L, 2 * WIDE_LANES), np.float64),
        mean_rings=((result_count, bag_count, BAG_PERMUTATION_COUNT, 2 * WIDE_LANES), np.float64),
        cluster_uniforms=(
            (round_up(bag_count * rule.L * WIDE_LANES, UNIFORM_CHUNK_SIZE),),
            np.float32,
        ),
        surrogate_results=((bag_count * rule.L, result_count, WIDE_LANES), np.float64),
        moment_sums=((K, coordinate_count + K, LANES), np.float64),
        step_sums=((source.output_count, LANES), np.float64),
    )


@routine
def seed_batch(
    source: SampleSource, purpose: int, owner: int, epoch: int, part: int, batch: SampleBatch
) -> None:
    """Seed `batch` for one `part` of the sample set that `purpose`, `owner` and `epoch` identify.

    All parts of a set share its scramble. Each has its own pseudorandom stream.
    """
    seed_stream(batch.stream, source.seed, purpose, owner, epoch << 16, False)
    fill_bits(batch.stream, batch.scramble_keys)
    seed_stream(batch.stream, source.seed, purpose, owner, (epoch << 16) + part + 1, False)


@routine
def write_batch_context(
    rule: RuleFunctionTable, distribution: FieldDistribution, tiles: Floats
) -> None:
    """Write the rows of `tiles` that all bags share: the position and the cluster's context."""
    for t in range(len(tiles)):
        view_wide_lanes(tiles)[t, rule.rows.position] = t % rule.L
        for row in range(rule.rows.alpha, rule.rows.total):
            view_wide_lanes(tiles)[t, row] = distribution.context_lane[row]


@routine
def draw_batch(source: SampleSource, index: int, batch: SampleBatch) -> None:
    """Set `batch.xi` to the patterns of batch `index`, and write the rule's noise to the tiles."""
    rule, points, xi = source.rule, source.points, view_wide_lanes(batch.xi)
    bag_count, coordinate_count = len(batch.variates), xi.shape[1]
    sobol_dimensions = len(points.lane_bits)
    K, normals = rule.rows.y, coordinate_count + rule.normals
    for bag in range(bag_count):
        variates, block = view_chunks(batch.variates[bag], WIDE_LANES), index * bag_count + bag
        cycle = block // len(points.block_bits)  # each pass through the points has its own scramble
        for d in range(sobol_dimensions):
            key = reinterpret(batch.scramble_keys[d], np.int32)
            bits = scramble_coordinate(
                points, block - cycle * len(points.block_bits), cycle, d, key
            )
            variates[d] = reinterpret(bits, np.float32)
        fill_bits(batch.stream, batch.variates[bag, sobol_dimensions * WIDE_LANES :])
        normals_end = 1 + rule.L * normals
        for first in range(1, normals_end, normals):
            transform_to_normal(
                batch.variates[bag, first * WIDE_LANES : (first + normals) * WIDE_LANES],
                batch.scratch,
            )
        variates[0] = bits_to_uniform(reinterpret(variates[0], np.int32) >> 9)
        for d in range(normals_end, len(variates)):
            variates[d] = bits_to_uniform(reinterpret(variates[d], np.int32) >> 9)
        for l in range(rule.L):
            t, first = bag * rule.L + l, 1 + l * normals
            for c in range(coordinate_count):  # the first K dimensions go to the last K axes
                xi[t, c + coordinate_count - K if c < K else c - K] = variates[first + c]
            first_uniform = normals_end + l * rule.uniforms
            tile = view_wide_lanes(batch.tiles)[t]
            write_noise(rule, tile, variates, first + coordinate_count, variates, first_uniform)


@routine
def write_fields(vectors: Floats, means: Floats, xi: Floats, first_row: int, tiles: Floats) -> None:
    """Write the fields of `vectors` on the patterns `xi` to `tiles`, from `first_row` on."""
    for t in range(len(tiles)):
        for i in range(len(vectors)):
            field = means[first_row + i]
            for c in range(vectors.shape[1]):
                if vectors[i, c] != 0:
                    field += vectors[i, c] * view_wide_lanes(xi)[t, c]
            view_wide_lanes(tiles)[t, first_row + i] = field


@routine
def write_all_fields(distribution: FieldDistribution, xi: Floats, tiles: Floats) -> None:
    """Write the students' and the teachers' fields on the patterns `xi` to `tiles`."""
    write_fields(distribution.J, distribution.means, xi, 0, tiles)
    write_fields(distribution.B, distribution.means, xi, len(distribution.J), tiles)


@routine
def apply_rule_to_batch(
    source: SampleSource, distribution: FieldDistribution, batch: SampleBatch
) -> None:
    """Compute the fields of `batch.xi` under `distribution`, and do `apply_rule`."""
    write_all_fields(distribution, batch.xi, batch.tiles)
    apply_rule(source.rule, batch.tiles)


@routine
def apply_rule(rule: RuleFunctionTable, tiles: Floats) -> None:
    """Set the rows of f in `tiles` to the outputs: F = f + g and then d, or else the error."""
    rows, wide_tiles = rule.rows, view_wide_lanes(tiles)
    if not rule.step:
        apply_to_lanes(rule.error, rule, tiles, len(tiles))
        for t in range(len(tiles)):
            wide_tiles[t, rows.f] = wide_tiles[t, rows.result]
        return
    apply_step(rule, tiles)
    if rule.bag:
        for first in range(0, len(tiles), rule.L):
            broadcast_bag_mean(rule, view_wide_lanes(tiles[first : first + rule.L]))
        apply_bag(rule, tiles)


@inline
def apply_step(rule: RuleFunctionTable, tiles: Floats) -> None:
    """Apply the rule's `step`, and its known term if it has one, to `tiles`."""
    apply_to_lanes(rule.step, rule, tiles, len(tiles))
    if rule.known:
        apply_to_lanes(rule.known, rule, tiles, len(tiles))


@inline
def apply_bag(rule: RuleFunctionTable, tiles: Floats) -> None:
    """Apply the rule's `bag`, and add g to f. The result rows must hold the bag means."""
    rows, wide_tiles = rule.rows, view_wide_lanes(tiles)
    apply_to_lanes(rule.bag, rule, tiles, len(tiles))
    for t in range(len(tiles)):
        for i in range(count_step_rows(rows)):
            wide_tiles[t, rows.f + i] += wide_tiles[t, rows.g + i]
        for i in range(count_result_rows(rows)):
            wide_tiles[t, rows.f] += propagate_nan(
                wide_tiles[t, rows.result + i]
            )  # `bag` might hide a NaN
