"""Learning one bag in overlap space."""

from fastar.compiler.kernel_interface import (
    apply_to_lanes,
    broadcast_bag_mean,
    get_decay,
    write_context,
    write_overlaps,
)
from fastar.compiler.tiles import ABSENT, propagate_nan
from fastar.engines.simulation.kernel_config import KernelConfig, get_alpha, is_bag_cancelled
from fastar.engines.simulation.model_features import (
    OptionalFeatures,
    add_squares,
    mix_students,
    project_onto_sphere,
    sum_bag_mixing,
    update_variables,
)
from fastar.engines.simulation.overlap_space.arrays import OverlapScratch
from fastar.engines.simulation.overlap_space.frames import (
    count_blocks,
    count_teacher_axes,
    count_vectors_per_pattern,
    dot,
    orthonormalise_drift,
    rotate_frames,
    view_block,
)
from fastar.engines.simulation.overlap_space.patterns import transform_pattern
from fastar.numerics.arrays import Floats, Words
from fastar.numerics.jit.compilation import inline
from fastar.numerics.jit.vector import Vector
from fastar.numerics.jit.views import View, gather_column, slice_view, view_lanes
from fastar.numerics.random.streams import draw_words, word_to_uniform


@inline
def learn_bag(
    config: KernelConfig,
    features: OptionalFeatures | None,
    tracked_teachers: Floats,
    scratch: OverlapScratch,
    bag_in_batch: int,
    bag: int,
) -> Vector:
    """Learn bag number `bag`, whose random numbers are at index `bag_in_batch` of the batch.

    Return each lane's sum of squared student fields and variables, for `check_replica`.
    """
    rule = config.rule  # not in a tuple assignment, which would copy it for every call
    J, variables, tiles = view_lanes(scratch.J), view_lanes(scratch.variables), scratch.tiles
    rows, K, inverse_N, block_count = rule.rows, len(J), 1 / config.N, count_blocks(features)
    drawn_vectors, offset, squared_norm = view_lanes(scratch.drawn_vectors)[bag_in_batch], 0, 0.0
    for l in range(rule.L):
        if is_bag_cancelled(config):
            break
        alpha = get_alpha(config, bag * rule.L + l)
        axis_count = _count_axes_before(config, features, l)
        decay_factor = 1 - get_decay(rule, alpha) * inverse_N
        coordinate_count = axis_count * block_count
        xi = slice_view(drawn_vectors, offset, offset + coordinate_count + block_count)
        tile = view_lanes(tiles)[l]
        cluster = 0.0
        if features is not None and features.transforms_patterns:
            cluster = transform_pattern(
                config, features, xi, bag_in_batch * rule.L + l, alpha, scratch
            )
        for k in range(K):
            x = 0.0
            for c in range(coordinate_count):
                x += J[k, c] * xi[c]
            tile[k], squared_norm = x, squared_norm + x * x
        _write_teacher_fields(config, xi, tile, scratch.retry_stream)
        write_context(rows, tile, alpha, l, cluster, variables)
        for b in range(block_count if rows.Q != ABSENT else 0):
            block = view_block(features, J, b)
            write_overlaps(rows, tile, b, block, block, tracked_teachers[b], dot, (0, axis_count))
        apply_to_lanes(rule.step, rule, tiles[l:], 1)
        update_variables(variables, tile, rows.f + K, inverse_N)
        if features is not None and rows.dJ != ABSENT:
            mix_students(
                J,
                coordinate_count,
                decay_factor,
                tile,
                rows.f + rows.dJ,
                inverse_N,
                view_lanes(scratch.J_buffer)[0],
            )
            decay_factor = 1.0
        for k in range(K):
            f = tile[rows.f + k] * inverse_N
            for c in range(coordinate_count):
                J[k, c] = decay_factor * J[k, c] + f * xi[c]
            for c in range(coordinate_count, coordinate_count + block_count):
                J[k, c] = f * xi[c]
        offset += len(xi)
        if features is not None and rule.sphere:
            project_onto_sphere(J, len(xi), features.sphere_radii, dot, (0, len(xi)))
        if features is not None and features.has_drift:
            orthonormalise_drift(
                drawn_vectors, offset, len(xi), len(config.teachers.B), block_count
            )
            offset = rotate_frames(config, alpha, J, drawn_vectors, offset, len(xi))
    if rule.bag:
        broadcast_bag_mean(rule, view_lanes(tiles))
        apply_to_lanes(rule.bag, rule, tiles, rule.L)
        # `bag` might mask a NaN from `step`
        squared_norm += propagate_nan(view_lanes(tiles)[0, rows.result])
        _apply_bag_steps(config, features, drawn_vectors, scratch, bag)
    return add_squares(squared_norm, variables)


@inline
def _count_axes_before(config: KernelConfig, features: OptionalFeatures | None, l: int) -> int:
    """Return the number of axes in each frame before pattern `l` of a bag is drawn."""
    return (
        count_teacher_axes(config, features)
        + config.K
        + l * count_vectors_per_pattern(config, features)
    )


@inline
def _apply_bag_steps(
    config: KernelConfig,
    features: OptionalFeatures | None,
    drawn_vectors: View,
    scratch: OverlapScratch,
    bag: int,
) -> None:
    """Apply the steps g and d that the rule's `bag` function has written to the tiles."""
    rule = config.rule
    J = view_lanes(scratch.J)
    tiles = view_lanes(scratch.tiles)
    J_buffer = view_lanes(scratch.J_buffer)
    rows = rule.rows
    K, coordinate_count = J.shape
    inverse_N = 1 / config.N
    block_count = count_blocks(features)
    total, offset = J, 0
    if features is not None and rows.dJ != ABSENT:
        mix_students(
            J, coordinate_count, 1.0, tiles[0], sum_bag_mixing(rows, tiles), inverse_N, J_buffer[0]
        )
    if features is not None and features.has_drift:
        # Each pattern has coordinates in the frames of its own time, so the sum of the steps is
        # accumulated separately and goes through the same rotations.
        total = J_buffer
        scratch.J_buffer.fill(0.0)
    for l in range(rule.L):
        if is_bag_cancelled(config):
            break
        axis_count = _count_axes_before(config, features, l) + 1
        xi = slice_view(drawn_vectors, offset, offset + axis_count * block_count)
        for k in range(K):
            g = tiles[l, rows.g + k] * inverse_N
            for c in range(len(xi)):
                total[k, c] += g * xi[c]
        update_variables(view_lanes(scratch.variables), tiles[l], rows.g + K, inverse_N)
        offset += len(xi)
        if features is not None and features.has_drift:
            offset = rotate_frames(
                config, get_alpha(config, bag * rule.L + l), total, drawn_vectors, offset, len(xi)
            )
    if features is not None and features.has_drift:
        for k in range(K):
            for c in range(coordinate_count):
                J[k, c] += total[k, c]
    if features is not None and rule.sphere:
        project_onto_sphere(J, coordinate_count, features.sphere_radii, dot, (0, coordinate_count))


@inline
def _write_teacher_fields(config: KernelConfig, xi: View, tile: View, retry_stream: Words) -> None:
    """Write the fields on `xi` of all teachers, or of one drawn at random, to `tile`."""
    B, row = config.teachers.B, config.rule.rows.y
    if config.teachers.is_drawn_at_random:
        y, teacher = 0.0, word_to_uniform(draw_words(retry_stream)) * len(B)
        for c in range(B.shape[1]):
            y += gather_column(B, teacher, c) * xi[c]
        tile[row] = y
    else:
        for m in range(len(B)):
            y = 0.0
            for c in range(B.shape[1]):
                y += B[m, c] * xi[c]
            tile[row + m] = y
