"""The random numbers and patterns of a batch of bags in overlap space.

`scratch.normals` holds the variates of the drawn vectors, then the rule's noise, then those of the
spikes. `scratch.uniforms` holds those for the χ variates, then the rule's noise.
"""

from fastar.compiler.kernel_interface import write_noise
from fastar.engines.simulation.kernel_config import KernelConfig, fill_cancellably, is_bag_cancelled
from fastar.engines.simulation.model_features import OptionalFeatures, draw_clusters
from fastar.engines.simulation.overlap_space.arrays import OverlapScratch
from fastar.engines.simulation.overlap_space.frames import (
    count_blocks,
    count_teacher_axes,
    count_vectors_per_pattern,
    view_block,
)
from fastar.numerics.jit.compilation import inline, routine
from fastar.numerics.jit.vector import LANES, Vector, to_double
from fastar.numerics.jit.views import View, gather_column, view_chunks, view_lanes
from fastar.numerics.random.variates import (
    compute_chi_constants,
    fill_normal,
    fill_uniform,
    transform_to_chi,
)


@routine
def draw_batch(
    config: KernelConfig, features: OptionalFeatures | None, scratch: OverlapScratch
) -> None:
    """Draw the random numbers of a batch, and write its vectors to `scratch.drawn_vectors`.

    A vector has normal coordinates on the existing axes. Its remainder defines a new axis, on which
    its coordinate is χ-distributed.
    """
    fill_cancellably(config, fill_normal, scratch.stream, scratch.normals)
    fill_uniform(scratch.stream, scratch.uniforms)
    z, u = view_chunks(scratch.normals, LANES), view_chunks(scratch.uniforms, LANES)
    drawn_vectors = view_lanes(scratch.drawn_vectors)
    block_count = count_blocks(features)
    offset = 0
    bags_per_batch, coordinates_per_bag = drawn_vectors.shape
    for i in range(config.rule.L * count_vectors_per_pattern(config, features)):
        if is_bag_cancelled(config):
            break
        axis_count = count_teacher_axes(config, features) + config.K + i
        for b in range(block_count):
            chi_constants = compute_chi_constants(float(config.block_sizes[b] - axis_count))
            new_coordinate = offset + axis_count * block_count + b
            for bag in range(bags_per_batch):
                for c in range(axis_count):
                    drawn_vectors[bag, offset + c * block_count + b] = z[
                        bag * coordinates_per_bag + offset + c * block_count + b
                    ]
                normal = to_double(z[bag * coordinates_per_bag + new_coordinate])
                uniform = u[(i * block_count + b) * bags_per_batch + bag]
                drawn_vectors[bag, new_coordinate] = transform_to_chi(
                    chi_constants, normal, uniform, scratch.retry_stream
                )
        offset += (axis_count + 1) * block_count


@inline
def write_rule_noise(
    config: KernelConfig,
    features: OptionalFeatures | None,
    bag_in_batch: int,
    scratch: OverlapScratch,
) -> None:
    """Write the rule's own variates for bag `bag_in_batch` to the tiles."""
    rule, (bags_per_batch, coordinates_per_bag, _) = config.rule, scratch.drawn_vectors.shape
    normals, uniforms = view_chunks(scratch.normals, LANES), view_chunks(scratch.uniforms, LANES)
    chi_count = (
        bags_per_batch
        * rule.L
        * count_vectors_per_pattern(config, features)
        * count_blocks(features)
    )
    for l in range(rule.L if rule.normals or rule.uniforms else 0):
        pattern_index = bag_in_batch * rule.L + l
        normal_offset = bags_per_batch * coordinates_per_bag + pattern_index * rule.normals
        uniform_offset = chi_count + pattern_index * rule.uniforms
        write_noise(
            rule, view_lanes(scratch.tiles)[l], normals, normal_offset, uniforms, uniform_offset
        )


@inline
def transform_pattern(
    config: KernelConfig,
    features: OptionalFeatures,
    xi: View,
    pattern_index: int,
    alpha: float,
    scratch: OverlapScratch,
) -> Vector:
    """Transform `xi` in place from standard normal z to the input ξ; return each lane's cluster.

    `pattern_index` is the index of the pattern in its batch.
    """
    rule = config.rule
    B = config.teachers.B
    bags_per_batch, coordinates_per_bag, _ = scratch.drawn_vectors.shape
    clusters = 0 * xi[0]
    if len(scratch.cluster_cdf) > 1:
        clusters = draw_clusters(rule, alpha, scratch.cluster_cdf, scratch.retry_stream)
    for b in range(count_blocks(features)):
        z, deviation = view_block(features, xi, b), gather_column(features.deviations, clusters, b)
        for c in range(len(z)):
            z[c] *= deviation
    spike_offset = bags_per_batch * (
        coordinates_per_bag + rule.L * rule.normals
    ) + pattern_index * len(features.spike_amplitudes)
    for m in range(features.means.shape[1]):
        shift = gather_column(features.means, clusters, m)
        if len(features.spike_amplitudes):
            shift += features.spike_amplitudes[m] * to_double(
                view_chunks(scratch.normals, LANES)[spike_offset + m]
            )
        for c in range(B.shape[1]):
            xi[c] += shift * B[m, c]
    return clusters
