"""The random numbers and patterns of a batch of bags in weight space."""

import numpy as np

from fastar.engines.simulation.engine import RANDOM_BATCH_SIZE
from fastar.engines.simulation.kernel_config import (
    KernelConfig,
    fill_cancellably,
    get_alpha,
    is_bag_cancelled,
)
from fastar.engines.simulation.model_features import OptionalFeatures, draw_clusters
from fastar.engines.simulation.weight_space.arrays import ReplicaViews, WeightScratch, clear_padding
from fastar.numerics.arrays import Floats, Singles, Words
from fastar.numerics.jit.compilation import inline, routine
from fastar.numerics.jit.memory import round_up
from fastar.numerics.jit.vector import LANES, convert, to_double
from fastar.numerics.jit.views import View, slice_view, view_chunks
from fastar.numerics.random.variates import (
    NORMAL_CHUNK_SIZE,
    SIGN_CHUNK_SIZE,
    UNIFORM_CHUNK_SIZE,
    fill_normal,
    fill_signs,
    fill_uniform,
)


@inline
def count_bags_per_fill(L: int, padded_N: int) -> int:
    """Return how many bags of `L` patterns one generator call fills. A batch is 1 or more fills."""
    return max(RANDOM_BATCH_SIZE // (L * padded_N), 1)


@inline
def view_pattern(inputs: Singles, pattern_index: int, J: View) -> View:
    """Return pattern `pattern_index` of `inputs`, with as many chunks as a student in `J`."""
    return slice_view(
        view_chunks(inputs, LANES), pattern_index * J.shape[1], (pattern_index + 1) * J.shape[1]
    )


@inline
def count_normals_per_pattern(config: KernelConfig, features: OptionalFeatures | None) -> int:
    """Return the number of normal variates per pattern for the rule's noise and the spikes."""
    return config.rule.normals + (0 if features is None else len(features.spike_amplitudes))


@routine
def draw_batch(
    config: KernelConfig,
    features: OptionalFeatures | None,
    vectors: ReplicaViews,
    stream: Words,
    first_bag: int,
    scratch: WeightScratch,
) -> None:
    """Draw the patterns, noise and clusters of the batch that begins at `first_bag` into `scratch`.

    With drifting teachers, a pattern is transformed only when it is learned, since its mean and
    spikes lie along the teachers of that time.
    """
    rule = config.rule
    padded_N = vectors.J.shape[1] * LANES
    patterns_per_batch = config.bags_per_batch * config.rule.L
    patterns_per_fill = count_bags_per_fill(rule.L, padded_N) * rule.L
    normal_count = count_normals_per_pattern(config, features)
    for first_pattern in range(0, patterns_per_batch, patterns_per_fill):
        if config.has_binary_inputs:
            inputs = scratch.inputs[
                _get_fill_slice(first_pattern, patterns_per_fill, padded_N, SIGN_CHUNK_SIZE)
            ]
            fill_cancellably(config, fill_signs, stream, inputs)
        else:
            inputs = scratch.inputs[
                _get_fill_slice(first_pattern, patterns_per_fill, padded_N, NORMAL_CHUNK_SIZE)
            ]
            fill_cancellably(config, fill_normal, stream, inputs)
        fill_normal(
            stream,
            scratch.normals[
                _get_fill_slice(first_pattern, patterns_per_fill, normal_count, NORMAL_CHUNK_SIZE)
            ],
        )
        fill_uniform(
            stream,
            scratch.uniforms[
                _get_fill_slice(first_pattern, patterns_per_fill, rule.uniforms, UNIFORM_CHUNK_SIZE)
            ],
        )
        if features is not None and len(scratch.cluster_cdf) > 1:
            for pattern_index in range(first_pattern, first_pattern + patterns_per_fill):
                alpha = get_alpha(config, first_bag * rule.L + pattern_index)
                scratch.clusters[pattern_index] = draw_clusters(
                    rule, alpha, scratch.cluster_cdf, stream
                )[0]
    for pattern_index in range(patterns_per_batch):
        if is_bag_cancelled(config):
            return
        clear_padding(
            vectors.block_edges,
            vectors.padding_masks,
            view_pattern(scratch.inputs, pattern_index, vectors.J),
        )
        if features is not None and not features.has_drift:
            transform_batch_pattern(config, features, vectors, pattern_index, scratch)


@inline
def _get_fill_slice(
    first_pattern: int, pattern_count: int, values_per_pattern: int, chunk_size: int
) -> slice:
    """Return the slice of a buffer for `pattern_count` patterns, rounded up to `chunk_size`.

    The next fill overwrites the excess.
    """
    return slice(
        first_pattern * values_per_pattern,
        first_pattern * values_per_pattern
        + round_up(pattern_count * values_per_pattern, chunk_size),
    )


@inline
def transform_batch_pattern(
    config: KernelConfig,
    features: OptionalFeatures,
    vectors: ReplicaViews,
    pattern_index: int,
    scratch: WeightScratch,
) -> None:
    """Apply `transform_pattern` to pattern `pattern_index` of the batch."""
    xi = view_pattern(scratch.inputs, pattern_index, vectors.J)
    normal_offset = pattern_index * count_normals_per_pattern(config, features)
    spike_normals = scratch.normals[normal_offset + config.rule.normals :]
    transform_pattern(
        features,
        vectors,
        xi,
        scratch.clusters[pattern_index],
        spike_normals,
        scratch.teacher_shifts,
    )


@routine
def transform_pattern(
    features: OptionalFeatures,
    vectors: ReplicaViews,
    xi: View,
    cluster: int,
    spike_normals: Singles,
    teacher_shifts: Floats,
) -> None:
    """Transform `xi` in place from standard variates z to an input ξ of `cluster`.

    `spike_normals` has one normal variate for each spike. `teacher_shifts` is scratch.
    """
    for m in range(features.means.shape[1]):
        teacher_shifts[m] = features.means[cluster, m]
    for m in range(len(features.spike_amplitudes)):
        teacher_shifts[m] += features.spike_amplitudes[m] * spike_normals[m]
    for b in range(features.deviations.shape[1] if features.transforms_patterns else 0):
        deviation = features.deviations[cluster, b]
        for i in range(vectors.block_edges[b], vectors.block_edges[b + 1]):
            inputs = deviation * to_double(xi[i])
            for m in range(features.means.shape[1]):
                inputs += teacher_shifts[m] * vectors.B[m, i]
            xi[i] = convert(inputs, np.float32)
