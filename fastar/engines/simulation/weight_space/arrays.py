"""The arrays of the weight-space kernel, and views of them.

An N-vector has the shape [chunk, lane]. Each block of the inputs is zero-padded to whole chunks.
"""

from typing import NamedTuple

from fastar.engines.simulation.kernel_config import KernelConfig
from fastar.numerics.arrays import Floats, Integers, Singles, Words
from fastar.numerics.jit.compilation import inline
from fastar.numerics.jit.views import View, slice_view, view_lanes, view_scalars, view_single_lane


class WeightReplicas(NamedTuple):
    """The state of all replicas of a job, and the layout that they share."""

    # [replica, vector, chunk, lane]; see `split_vectors`. In one array, the teachers separate the
    # students of different replicas, which avoids false sharing between threads.
    vectors: Floats
    variables: Floats  # [replica, entry], padded to a multiple of `LANES`
    window_products: Floats  # [replica, row, position] of the current window; see windows.py
    window_positions: Integers  # of each pattern of a batch in its window, then a sentinel 0
    block_edges: Integers  # the first chunk of each block, then the total number of chunks
    # [block, lane]: 0 in the padding lanes of a block's last chunk, otherwise 1
    padding_masks: Singles
    frames: Floats  # [replica, axis, chunk, lane]: the axes for building `vectors`; later scratch
    build_steps_done: Integers  # see `run_build_step`
    initial_coordinates: Floats  # [replica, student, block, axis]
    tracked_teachers: Floats  # [replica, teacher, axis]; random in the sign-flip ensemble
    streams: Words  # for the training patterns
    batch_streams: Words  # `streams` before the current batch, so that it can be redrawn
    auxiliary_streams: Words  # for building the vectors and for test patterns
    tests_done: Integers  # test patterns evaluated at the current record; 0 once all are
    eps_test: Floats  # [replica, record]; the running sum of the errors while a test is incomplete


class WeightScratch(NamedTuple):
    """The working arrays of one thread."""

    inputs: Singles  # the concatenated patterns of a batch
    normals: Singles  # for each pattern, the rule's noise and then the variates of the spikes
    uniforms: Singles
    clusters: Integers  # of each pattern
    pattern_buffer: Singles  # one N-vector of variates
    along: Floats  # the students' coordinates, for a rule that reads R
    stream: Words
    tiles: Floats
    deferred_steps: Floats  # [pattern, student]: f/N and g/N that have not been applied yet
    variables: Floats  # a working copy, which avoids false sharing between threads
    window_products: Floats  # a working copy too
    rollback_vectors: Floats  # the vectors that a long bag changes, as they were before it
    cluster_cdf: Floats  # see `update_cluster_cdf`
    teacher_shifts: Floats  # a pattern's mean and spike components along each teacher
    spike_normals: Singles  # of a test pattern
    mixing_column: Floats  # one chunk of each student, for `mix_students`
    drift_axes: Floats  # the teachers' M axes, then the M axes towards which they rotate


class ReplicaViews(NamedTuple):
    """Views of the N-vectors of one replica, with their layout."""

    J: View
    B: View  # the teachers that label the patterns
    axes: View  # the frame's axes that span the tracked teachers; of unit length in each block
    tracked_teachers: Floats  # their coordinates on `axes`
    block_edges: Integers
    padding_masks: View
    window_positions: View


@inline
def split_vectors(config: KernelConfig, vectors: Floats) -> tuple[Floats, Floats, Floats]:
    """Return the students, the labelling teachers and the axes in one replica's `vectors`."""
    K, first_axis = config.K, config.K + len(config.teachers.B)
    return vectors[:K], vectors[K:first_axis], vectors[first_axis:]


@inline
def view_replica(config: KernelConfig, replicas: WeightReplicas, replica: int) -> ReplicaViews:
    """Return the views of `replica`, an index into `replicas`."""
    J, B, axes = split_vectors(config, replicas.vectors[replica])
    layout = (
        replicas.block_edges,
        view_lanes(replicas.padding_masks),
        view_scalars(replicas.window_positions),
    )
    return ReplicaViews(
        view_lanes(J), view_lanes(B), view_lanes(axes), replicas.tracked_teachers[replica], *layout
    )


@inline
def view_block(block_edges: Integers, vector: View, block: int) -> View:
    """Return the chunks of `vector` that belong to `block`."""
    return slice_view(vector, block_edges[block], block_edges[block + 1])


@inline
def clear_padding(block_edges: Integers, padding_masks: View, vector: View) -> None:
    """Set the padding at the end of each block of `vector` to zero."""
    for b in range(len(padding_masks)):
        vector[block_edges[b + 1] - 1] *= padding_masks[b]


@inline
def view_tiles(scratch: WeightScratch) -> View:
    """Return `scratch.tiles` as scalars [pattern in the bag, row]."""
    return view_single_lane(scratch.tiles)


@inline
def view_variables(config: KernelConfig, scratch: WeightScratch) -> View:
    """Return `scratch.variables` without their padding."""
    return slice_view(view_scalars(scratch.variables), 0, config.rule.rows.variable_count)
