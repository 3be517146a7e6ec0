"""Random orthonormal frames in N dimensions, for building a replica's vectors and for drift.

A replica's N-vectors are built from their coordinates, in one frame for each block. With thousands
of teachers that takes minutes, so it is divided into resumable steps: one for each axis of the
frame, one for each student and teacher, and a last one that stores the tracked axes.
"""

import math

from fastar.engines.simulation.kernel_config import KernelConfig
from fastar.engines.simulation.model_features import compute_drift_rotation
from fastar.engines.simulation.weight_space.arrays import (
    ReplicaViews,
    WeightReplicas,
    WeightScratch,
    clear_padding,
    split_vectors,
    view_block,
)
from fastar.engines.simulation.weight_space.vector_ops import clear_vector, dot, scale_and_add
from fastar.numerics.arrays import Floats, Integers, Singles, Words
from fastar.numerics.jit.compilation import inline, routine
from fastar.numerics.jit.memory import round_up
from fastar.numerics.jit.vector import LANES
from fastar.numerics.jit.views import View, view_chunks, view_lanes
from fastar.numerics.random.streams import StreamPurpose, draw_lane_uniform, seed_stream
from fastar.numerics.random.variates import NORMAL_CHUNK_SIZE, fill_normal


@inline
def count_build_steps(config: KernelConfig, replicas: WeightReplicas) -> int:
    """Return the number of steps that build one replica."""
    return replicas.frames.shape[1] + config.K + len(config.teachers.B) + 1


@routine
def run_build_step(
    config: KernelConfig, replicas: WeightReplicas, replica: int, normals: Singles
) -> None:
    """Run the next build step of `replica`. `normals` is scratch for one N-vector."""
    J, B, axes = split_vectors(config, replicas.vectors[replica])
    frame = view_lanes(replicas.frames)[replica]
    step = replicas.build_steps_done[replica]
    stream = replicas.auxiliary_streams[replica]
    teachers = config.teachers
    tracked_teachers = replicas.tracked_teachers[replica]
    block_edges = replicas.block_edges
    k, m = step - len(frame), step - len(frame) - len(J)  # index of this step's student or teacher
    # Until the last step, the first axis is scratch for the mean of sign-flipped teachers.
    teacher_mean = view_lanes(axes)[0]
    if step == 0:
        global_replica = config.first_replica + replica
        seed_stream(
            replicas.streams[replica], config.seed, StreamPurpose.PATTERNS, global_replica, 0, False
        )
        seed_stream(stream, config.seed, StreamPurpose.FRAME, global_replica, 0, False)
    if k < 0:
        _draw_axis(block_edges, view_lanes(replicas.padding_masks), stream, normals, frame, step)
    elif k < len(J):
        for b in range(len(config.block_sizes)):
            _embed_block(
                block_edges,
                b,
                1.0,
                replicas.initial_coordinates[replica, k, b],
                frame,
                view_lanes(J)[k],
            )
    elif m < len(B) and teachers.is_sign_flipped:
        _flip_signs(stream, teachers.B[m, 0], replicas.frames[replica, 0], B[m])
        scale_and_add(teacher_mean, 1.0, 1 / len(B), view_lanes(B)[m])
    elif m < len(B):
        _embed_teacher(config, block_edges, m, frame, view_lanes(B)[m])
    else:
        if teachers.is_sign_flipped:
            # Choose axis 1 so that axes 0 and 1 span the teachers' actual mean.
            scale_and_add(frame[1], 0.0, 1.0, teacher_mean)
            _orthonormalise(block_edges, 0, frame, 1)
            tracked_teachers[1, 0] = dot(teacher_mean, frame[0])
            tracked_teachers[1, 1] = dot(teacher_mean, frame[1])
        for c in range(len(axes)):
            scale_and_add(view_lanes(axes)[c], 0.0, 1.0, frame[c])
    replicas.build_steps_done[replica] += 1


@inline
def _draw_axis(
    block_edges: Integers, padding_masks: View, stream: Words, normals: Singles, axes: View, i: int
) -> None:
    """Set `axes[i]` to a random vector that is orthonormal to `axes[:i]` in each block."""
    fill_normal(stream, normals)
    clear_padding(block_edges, padding_masks, view_chunks(normals, LANES))
    for c in range(axes.shape[1]):
        axes[i, c] = view_chunks(normals, LANES)[c]
    for b in range(len(padding_masks)):
        _orthonormalise(block_edges, b, axes, i)


@routine
def _orthonormalise(block_edges: Integers, block: int, axes: View, i: int) -> None:
    """Orthonormalise `axes[i]` against `axes[:i]` in `block`, by modified Gram–Schmidt.

    Repeat if the projections removed over half of its length, since roundoff then spoils the
    orthogonality. A vector that is linearly dependent within roundoff becomes zero.
    """
    axis = view_block(block_edges, axes[i], block)
    for _ in range(3):
        old_squared_norm = dot(axis, axis)
        for j in range(i):
            earlier = view_block(block_edges, axes[j], block)
            scale_and_add(axis, 1.0, -dot(axis, earlier), earlier)
        new_squared_norm = dot(axis, axis)
        is_independent = new_squared_norm > 1e-24 * old_squared_norm
        scale_and_add(axis, 1 / math.sqrt(new_squared_norm) if is_independent else 0.0, 0.0, axis)
        if new_squared_norm > old_squared_norm / 4:
            break


@inline
def _embed_teacher(
    config: KernelConfig, block_edges: Integers, m: int, frame: View, teacher: View
) -> None:
    """Set `teacher` to the N-vector that has the coordinates of teacher `m` in `frame`."""
    for b in range(len(config.block_sizes)):
        _embed_block(block_edges, b, config.teacher_scales[b], config.teachers.B[m], frame, teacher)


@routine
def _embed_block(
    block_edges: Integers, block: int, scale: float, coordinates: Floats, frame: View, vector: View
) -> None:
    """Set `block` of `vector` to `scale` Σ_c `coordinates[c]` `frame[c]`."""
    vector = view_block(block_edges, vector, block)
    clear_vector(vector)
    for c in range(len(coordinates)):
        scale_and_add(vector, 1.0, scale * coordinates[c], view_block(block_edges, frame[c], block))


@inline
def _flip_signs(stream: Words, R_B: float, true_teacher: Floats, teacher: Floats) -> None:
    """Set `teacher` to `true_teacher` with each sign flipped with probability (1 − `R_B`)/2."""
    for c in range(len(true_teacher)):
        for lane in range(LANES):
            is_flipped = draw_lane_uniform(stream, lane) < (1 - R_B) / 2
            teacher[c, lane] = -true_teacher[c, lane] if is_flipped else true_teacher[c, lane]


@routine
def rotate_teachers(
    config: KernelConfig, vectors: ReplicaViews, alpha: float, stream: Words, scratch: WeightScratch
) -> None:
    """Apply one pattern's drift to the teachers and the axes of `vectors`.

    Each axis rotates towards a random axis that is orthogonal to all other old and new axes.
    """
    axes = vectors.axes
    frame = view_lanes(scratch.drift_axes)
    one_minus_cosine, sine = compute_drift_rotation(config, alpha)
    M = len(axes)
    normals = scratch.pattern_buffer[: round_up(axes.shape[1] * LANES, NORMAL_CHUNK_SIZE)]
    for m in range(M):
        for i in range(axes.shape[1]):
            frame[m, i] = axes[m, i]
    for m in range(M):
        _draw_axis(vectors.block_edges, vectors.padding_masks, stream, normals, frame, M + m)
        scale_and_add(axes[m], 1 - one_minus_cosine, sine, frame[M + m])
    for m in range(M):
        _embed_teacher(config, vectors.block_edges, m, axes, vectors.B[m])
