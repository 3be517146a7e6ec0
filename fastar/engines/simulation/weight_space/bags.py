"""Learning one bag in weight space.

A pattern that is alone in its window is learned directly, with one pass over the N-vectors for its
fields and one for its steps. Longer windows are described in windows.py.
"""

from fastar.compiler.kernel_interface import (
    apply_to_lanes,
    broadcast_bag_mean,
    get_decay,
    write_context,
    write_noise,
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
from fastar.engines.simulation.weight_space.arrays import (
    ReplicaViews,
    WeightScratch,
    view_block,
    view_tiles,
    view_variables,
)
from fastar.engines.simulation.weight_space.frames import rotate_teachers
from fastar.engines.simulation.weight_space.patterns import (
    count_normals_per_pattern,
    transform_batch_pattern,
    view_pattern,
)
from fastar.engines.simulation.weight_space.vector_ops import dot, dot2, dot4, scale_and_add
from fastar.engines.simulation.weight_space.windows import (
    apply_deferred_steps,
    compute_window_products,
    copy_window_fields,
    defer_steps,
)
from fastar.numerics.arrays import Floats, Words
from fastar.numerics.jit.compilation import inline, routine
from fastar.numerics.jit.views import View, view_lanes, view_scalars
from fastar.numerics.random.streams import draw_lane_uniform


@inline
def learn_bag(
    config: KernelConfig,
    features: OptionalFeatures | None,
    vectors: ReplicaViews,
    stream: Words,
    scratch: WeightScratch,
    bag_in_batch: int,
    bag: int,
) -> float:
    """Learn bag number `bag`, whose random numbers are at index `bag_in_batch` of the batch.

    Return the sum of the squared student fields and variables, for `check_replica`.
    """
    rule = config.rule  # not in a tuple assignment, which would copy it for every call
    rows, tiles, window_positions = rule.rows, view_tiles(scratch), vectors.window_positions
    K, L, inverse_N, variables = config.K, rule.L, 1 / config.N, view_variables(config, scratch)
    normals = view_scalars(scratch.normals)
    uniforms = view_scalars(scratch.uniforms)
    squared_norm = 0.0
    for l in range(L):
        if is_bag_cancelled(config):
            break
        pattern_index, alpha, tile = bag_in_batch * L + l, get_alpha(config, bag * L + l), tiles[l]
        position = window_positions[pattern_index]
        ends_window = window_positions[pattern_index + 1] == 0
        is_single_pattern = position == 0 and ends_window
        if is_single_pattern:
            _write_pattern_to_tile(config, features, vectors, stream, scratch, pattern_index, tile)
        else:
            if position == 0:
                compute_window_products(vectors, scratch, pattern_index)
            copy_window_fields(scratch, position, tile, rows.f)
        write_context(
            rows, tile, alpha, l, view_scalars(scratch.clusters)[pattern_index], variables
        )
        normal_offset = pattern_index * count_normals_per_pattern(config, features)
        uniform_offset = pattern_index * rule.uniforms
        write_noise(rule, tile, normals, normal_offset, uniforms, uniform_offset)
        apply_to_lanes(rule.step, rule, scratch.tiles[l:], 1)
        for k in range(K):
            squared_norm += tile[k] * tile[k]
        update_variables(variables, tile, rows.f + K, inverse_N)
        if is_single_pattern:
            _apply_steps_immediately(
                config, features, vectors, stream, scratch, pattern_index, tile, alpha
            )
        else:
            defer_steps(config, scratch, pattern_index, position, tile, rows.f)
            if ends_window and not (rule.bag and l == L - 1):
                apply_deferred_steps(
                    config, vectors.J, scratch, pattern_index - position, pattern_index + 1
                )
    if rule.bag:
        _apply_bag_steps(config, features, vectors, scratch, bag_in_batch * L)
        squared_norm += propagate_nan(tiles[0, rows.result])  # `bag` might mask a NaN from `step`
    return add_squares(squared_norm, variables)


@inline
def _write_pattern_to_tile(
    config: KernelConfig,
    features: OptionalFeatures | None,
    vectors: ReplicaViews,
    stream: Words,
    scratch: WeightScratch,
    pattern_index: int,
    tile: View,
) -> None:
    """Write the fields of pattern `pattern_index` to `tile`, and Q and R if the rule reads them."""
    rows, J, B = config.rule.rows, vectors.J, vectors.B
    if features is not None and features.has_drift:
        transform_batch_pattern(config, features, vectors, pattern_index, scratch)
    first_teacher = (
        int(draw_lane_uniform(stream, 0) * len(B)) if config.teachers.is_drawn_at_random else 0
    )
    write_fields(J, B, first_teacher, view_pattern(scratch.inputs, pattern_index, J), tile, rows.f)
    if rows.Q != ABSENT:
        write_current_overlaps(config, vectors, scratch.along, tile)


@inline
def _apply_steps_immediately(
    config: KernelConfig,
    features: OptionalFeatures | None,
    vectors: ReplicaViews,
    stream: Words,
    scratch: WeightScratch,
    pattern_index: int,
    tile: View,
    alpha: float,
) -> None:
    """Apply the weight decay, the steps in `tile`, the sphere and the drift for one pattern."""
    rule, J, inverse_N = config.rule, vectors.J, 1 / config.N
    rows, xi = rule.rows, view_pattern(scratch.inputs, pattern_index, J)
    decay_factor = 1 - get_decay(rule, alpha) * inverse_N
    if features is not None and rows.dJ != ABSENT:
        mix_students(
            J,
            len(xi),
            decay_factor,
            tile,
            rows.f + rows.dJ,
            inverse_N,
            view_lanes(scratch.mixing_column),
        )
        decay_factor = 1.0
    for k in range(len(J)):
        scale_and_add(J[k], decay_factor, tile[rows.f + k] * inverse_N, xi)
    if features is not None and rule.sphere:
        project_onto_sphere(J, len(xi), features.sphere_radii, dot, ())
    if features is not None and features.has_drift:
        rotate_teachers(config, vectors, alpha, stream, scratch)


@inline
def _apply_bag_steps(
    config: KernelConfig,
    features: OptionalFeatures | None,
    vectors: ReplicaViews,
    scratch: WeightScratch,
    first_pattern: int,
) -> None:
    """Call the rule's `bag` function, and apply or defer its steps g and d.

    `first_pattern` is the index of the bag's first pattern in the batch.
    """
    rule, J, window_positions = config.rule, vectors.J, vectors.window_positions
    rows, tiles, K, L, inverse_N = rule.rows, view_tiles(scratch), config.K, rule.L, 1 / config.N
    broadcast_bag_mean(rule, tiles)
    apply_to_lanes(rule.bag, rule, scratch.tiles, L)
    for l in range(L):
        update_variables(view_variables(config, scratch), tiles[l], rows.g + K, inverse_N)
        defer_steps(
            config,
            scratch,
            first_pattern + l,
            window_positions[first_pattern + l],
            tiles[l],
            rows.g,
        )
    if features is not None and rows.dJ != ABSENT:
        row, column = sum_bag_mixing(rows, tiles), view_lanes(scratch.mixing_column)
        mix_students(J, J.shape[1], 1.0, tiles[0], row, inverse_N, column)
    if window_positions[first_pattern + L] == 0:
        apply_deferred_steps(
            config, J, scratch, first_pattern - window_positions[first_pattern], first_pattern + L
        )
    if features is not None and rule.sphere:
        project_onto_sphere(J, J.shape[1], features.sphere_radii, dot, ())


@inline
def write_fields(
    J: View, B: View, first_teacher: int, xi: View, fields: View, field_count: int
) -> None:
    """Write `field_count` fields on `xi` to `fields`: those of `J`, then of `B[first_teacher:]`.

    Up to four fields share one pass over `xi`.
    """

    def get_vector(i: int) -> View:
        return J[i] if i < len(J) else B[first_teacher + i - len(J)]

    i = 0
    while i + 2 < field_count:
        last = min(i + 3, field_count - 1)
        sums = dot4(get_vector(i), get_vector(i + 1), get_vector(i + 2), get_vector(last), xi)
        fields[i], fields[i + 1], fields[i + 2], fields[last] = sums
        i += 4
    if i < field_count:
        fields[i], fields[field_count - 1] = dot2(get_vector(i), get_vector(field_count - 1), xi)


@routine
def write_current_overlaps(
    config: KernelConfig, vectors: ReplicaViews, along: Floats, tile: View
) -> None:
    """Write Q and R of `vectors` to `tile`, if the rule reads them. `along` is scratch."""
    rows, J, axes, block_edges = config.rule.rows, vectors.J, vectors.axes, vectors.block_edges
    for k in range(len(J) if rows.R != ABSENT else 0):
        for c in range(len(axes)):
            along[k, c] = 0.0
            for b in range(len(config.block_sizes)):
                block_overlap = dot(
                    view_block(block_edges, J[k], b), view_block(block_edges, axes[c], b)
                )
                along[k, c] += config.teacher_scales[b] * block_overlap
    write_overlaps(rows, tile, 0, J, along, vectors.tracked_teachers, dot, ())
