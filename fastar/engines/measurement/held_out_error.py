"""Mean error on a held-out set of independent Gaussian test patterns."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fastar.compiler import BoundRule
from fastar.compiler.kernel_interface import RuleFunctionTable, apply_to_lanes
from fastar.engines.field_distribution import (
    FieldDistributions,
    create_distributions,
    get_distribution,
    update_distributions,
)
from fastar.engines.sampling.batch import write_all_fields, write_batch_context
from fastar.model import Model
from fastar.model.state.coordinates import Students, count_coordinates, select_students
from fastar.numerics.arrays import Floats, Integers, Singles, Words
from fastar.numerics.jit.compilation import inline, kernel
from fastar.numerics.jit.memory import allocate_aligned, round_up
from fastar.numerics.jit.vector import WIDE_LANES, replace_lane, to_double, where
from fastar.numerics.jit.vector_math import sum_lanes
from fastar.numerics.jit.views import view_chunks, view_wide_lanes
from fastar.numerics.random.streams import STREAM_SHAPE, seed_stream
from fastar.numerics.random.variates import UNIFORM_CHUNK_SIZE, fill_normal, fill_uniform

_TILE_COUNT = 4  # tiles of test patterns that are drawn and evaluated together


class HeldOutProgress(NamedTuple):
    """The progress of a partly evaluated test set, from which a later call resumes."""

    # [1]: patterns evaluated so far; 0 unless a test set is partly evaluated
    pattern_count: Integers
    stream: Words
    error_sums: Floats  # [1, lane]


class _HeldOutScratch(NamedTuple):
    distributions: FieldDistributions
    normals: Singles
    cluster_uniforms: Singles  # select each pattern's cluster
    xi: Floats
    tiles: Floats
    errors: Floats


def create_held_out_progress() -> HeldOutProgress:
    """Return the progress of a test set that has not been started."""
    return HeldOutProgress(
        np.zeros(1, np.int64), np.zeros(STREAM_SHAPE, np.uint64), np.zeros((1, WIDE_LANES))
    )


def estimate_test_pattern_seconds(model: Model) -> float:
    """Return the estimated time to evaluate one test pattern of `model`."""
    return 1e-9 * count_coordinates(model) * model.data.cluster_count


@inline
def _write_errors(rule: RuleFunctionTable, stream: Words, scratch: _HeldOutScratch) -> None:
    """Draw `_TILE_COUNT` tiles of patterns from `stream`, and write their `scratch.errors`.

    Every cluster is evaluated in every lane, and each lane keeps the error of the cluster it drew.
    """
    (distributions, normals, cluster_uniforms, xi, tiles, errors), cumulative_weight = scratch, 0.0
    fill_normal(stream, normals)
    for i in range(len(normals) // WIDE_LANES):
        view_chunks(xi, WIDE_LANES)[i] = view_chunks(normals, WIDE_LANES)[i]
    if len(distributions.weights) > 1:
        fill_uniform(stream, cluster_uniforms)
    for cluster, weight in enumerate(distributions.weights):
        write_batch_context(rule, get_distribution(distributions, cluster), tiles)
        write_all_fields(get_distribution(distributions, cluster), xi, tiles)
        apply_to_lanes(rule.error, rule, tiles, _TILE_COUNT)
        for t in range(_TILE_COUNT):
            in_earlier_cluster = (
                to_double(view_chunks(cluster_uniforms, WIDE_LANES)[t]) < cumulative_weight
            )
            error = view_wide_lanes(tiles)[t, rule.rows.result]
            view_wide_lanes(errors)[t] = where(
                in_earlier_cluster, view_wide_lanes(errors)[t], error
            )
        cumulative_weight += weight


@kernel
def _fill_held_out_errors(
    rule: RuleFunctionTable,
    students: Students,
    alpha: Floats,
    keys: Integers,
    counts: tuple[int, int],
    progress: HeldOutProgress,
    scratch: _HeldOutScratch,
    out: Floats,
) -> None:
    (pattern_count, pattern_budget), error_sums = counts, view_wide_lanes(progress.error_sums)
    for i in range(len(out)):
        done_count = progress.pattern_count[0]
        if done_count == 0:
            seed_stream(progress.stream, keys[i, 0], keys[i, 1], keys[i, 2], keys[i, 3], False)
            error_sums[0] = 0.0
        update_distributions(rule, scratch.distributions, select_students(students, i), alpha[i])
        for first in range(
            done_count, min(done_count + pattern_budget, pattern_count), _TILE_COUNT * WIDE_LANES
        ):
            _write_errors(rule, progress.stream, scratch)
            for t in range(_TILE_COUNT):
                error = view_wide_lanes(scratch.errors)[t]
                for lane in range(max(pattern_count - first - t * WIDE_LANES, 0), WIDE_LANES):
                    error = replace_lane(error, lane, 0.0)
                error_sums[0] += error
        progress.pattern_count[0] = (
            done_count + pattern_budget if done_count + pattern_budget < pattern_count else 0
        )
        out[i] = sum_lanes(error_sums[0]) / pattern_count


def compute_held_out_errors(
    bound: BoundRule,
    students: Students,
    alpha: Floats,
    key: tuple[ArrayLike, ...],
    pattern_count: int,
    progress: HeldOutProgress,
    pattern_budget: int,
) -> Floats:
    """Return the mean error of each state in `students` on `pattern_count` test patterns.

    `key` is (seed, purpose, owner, part), broadcast over the states, and selects their streams. A
    call evaluates about `pattern_budget` patterns for each state. If that does not complete the
    test set, `students` must be a single state, and the next call resumes from `progress`. The
    result is valid once `progress.pattern_count` is 0 again, and does not depend on the budget.
    """
    model, rule = bound.model, bound.get_function_table("error", width=WIDE_LANES)
    keys = np.stack(
        [np.broadcast_to(component, students.shape) for component in key], 1, dtype=np.int64
    )
    xi = allocate_aligned((_TILE_COUNT, count_coordinates(model), WIDE_LANES))
    out = np.empty(students.shape)
    scratch = _HeldOutScratch(
        distributions=create_distributions(model, rule, model.teachers.true_vectors),
        normals=allocate_aligned((xi.size,), np.float32),
        cluster_uniforms=allocate_aligned(
            (round_up(_TILE_COUNT * WIDE_LANES, UNIFORM_CHUNK_SIZE),), np.float32
        ),
        xi=xi,
        tiles=allocate_aligned((_TILE_COUNT, rule.rows.total, WIDE_LANES)),
        errors=allocate_aligned((_TILE_COUNT, WIDE_LANES)),
    )
    counts = pattern_count, round_up(pattern_budget, _TILE_COUNT * WIDE_LANES)
    _fill_held_out_errors(rule, students.flatten(), alpha, keys, counts, progress, scratch, out)
    return out
