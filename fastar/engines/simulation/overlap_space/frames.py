"""The blocks' orthonormal frames: their sizes, their reduction after a bag, and teacher drift."""

import math

from fastar.engines.simulation.kernel_config import KernelConfig
from fastar.engines.simulation.model_features import OptionalFeatures, compute_drift_rotation
from fastar.numerics.jit.compilation import inline, routine
from fastar.numerics.jit.vector import Vector, where
from fastar.numerics.jit.views import View, slice_view, stride_view


@inline
def count_blocks(features: OptionalFeatures | None) -> int:
    """Return the number of blocks of the inputs: a compile-time 1 if `features` is None."""
    return 1 if features is None else features.deviations.shape[1]


@inline
def view_block(features: OptionalFeatures | None, vectors: View, block: int) -> View:
    """Return the coordinates of `block` in the interleaved `vectors`."""
    return stride_view(vectors, block, count_blocks(features))


@inline
def count_teacher_axes(config: KernelConfig, features: OptionalFeatures | None) -> int:
    """Return the number of the teachers' axes in each block's frame."""
    return config.teachers.B.shape[1] // count_blocks(features)


@inline
def count_vectors_per_pattern(config: KernelConfig, features: OptionalFeatures | None) -> int:
    """Return how many vectors are drawn per pattern: itself, and one for each drifting teacher."""
    return 1 if features is None else 1 + features.has_drift * len(config.teachers.B)


@inline
def dot(u: View, v: View, start: int, stop: int) -> Vector:
    """Return the inner product of `u` and `v` over the coordinates [`start`, `stop`)."""
    total = 0.0
    for c in range(stop - 1, start - 1, -1):  # backwards, to add the bag's small terms first
        total += u[c] * v[c]
    return total


@inline
def triangularise(J: View, teacher_axis_count: int) -> None:
    """Eliminate a bag's axes from the students `J` of one block, by Householder reflections.

    Afterwards student k has no component beyond axis `teacher_axis_count` + k, and all overlaps are
    unchanged. Coordinates on the bag's axes are left stale: the next bag overwrites them.
    """
    K, axis_count = J.shape
    for k in range(K):
        diagonal = teacher_axis_count + k
        norm = math.copysign(math.sqrt(dot(J[k], J[k], diagonal, axis_count)), J[k, diagonal])
        if k + 1 < K:
            J[k, diagonal] += norm  # J[k] is now the Householder vector
            scale = where(abs(norm) > 1e-150, 1 / (norm * J[k, diagonal]), 0.0)
            for i in range(k + 1, K):
                projection = dot(J[i], J[k], diagonal, axis_count) * scale
                for c in range(diagonal, axis_count):
                    J[i, c] -= projection * J[k, c]
                J[i, diagonal] = -J[i, diagonal]
        J[k, diagonal] = norm
        for c in range(diagonal + 1, teacher_axis_count + K):
            J[k, c] = 0.0


@inline
def _view_drift_vector(
    drawn_vectors: View, offset: int, coordinate_count: int, m: int, block: int, block_count: int
) -> View:
    """Return the coordinates in `block` of drift vector `m`, of those stored from `offset` on.

    The frames have `coordinate_count` coordinates before vector 0, and each vector adds an axis.
    """
    first = offset + m * coordinate_count + block_count * (m * (m + 1) // 2)
    return stride_view(
        slice_view(drawn_vectors, first, first + coordinate_count + (m + 1) * block_count),
        block,
        block_count,
    )


@routine
def orthonormalise_drift(
    drawn_vectors: View, offset: int, coordinate_count: int, M: int, block_count: int
) -> None:
    """Orthonormalise the `M` drift vectors from `offset` on outside the teachers' span.

    This is Gram–Schmidt in each block. The first `M` coordinates are ignored from here on.
    """
    for b in range(block_count):
        for m in range(M):
            W = _view_drift_vector(drawn_vectors, offset, coordinate_count, m, b, block_count)
            for j in range(m):
                earlier = _view_drift_vector(
                    drawn_vectors, offset, coordinate_count, j, b, block_count
                )
                projection = dot(W, earlier, M, len(earlier))
                for c in range(M, len(earlier)):
                    W[c] -= projection * earlier[c]
            scale = 1 / math.sqrt(dot(W, W, M, len(W)))
            for c in range(M, len(W)):
                W[c] *= scale


@routine
def rotate_frames(
    config: KernelConfig,
    alpha: float,
    vectors: View,
    drawn_vectors: View,
    offset: int,
    coordinate_count: int,
) -> int:
    """Transform `vectors` to the frames whose axis m has rotated towards drift vector m.

    The teachers rotate with these axes, and so keep their coordinates. The drift vectors begin at
    `offset` in `drawn_vectors`; return the offset after them.
    """
    M = len(config.teachers.B)
    block_count = len(config.block_sizes)
    one_minus_cosine, sine = compute_drift_rotation(config, alpha)
    for b in range(block_count):
        for m in range(M):
            W = _view_drift_vector(drawn_vectors, offset, coordinate_count, m, b, block_count)
            for k in range(len(vectors)):
                u = stride_view(vectors[k], b, block_count)
                u[len(W) - 1] = 0.0
                along_axis, along_drift = u[m], dot(u, W, M, len(W))
                u[m] += sine * along_drift - one_minus_cosine * along_axis
                for c in range(M, len(W)):
                    u[c] -= (sine * along_axis + one_minus_cosine * along_drift) * W[c]
    return offset + M * coordinate_count + block_count * (M * (M + 1) // 2)
