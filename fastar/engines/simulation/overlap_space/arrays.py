"""The arrays of the overlap-space kernel. A *pack* is `LANES` replicas, one in each lane."""

from typing import NamedTuple

from fastar.numerics.arrays import Floats, Singles, Words


class ReplicaPacks(NamedTuple):
    """The state of all packs of a job."""

    J: Floats  # [pack, student, coordinate, lane]
    variables: Floats  # [pack, entry, lane]
    streams: Words  # for the variates that are drawn in batches
    retry_streams: Words  # for rejection sampling, and for choosing clusters and teachers
    tracked_teachers: Floats  # [block, teacher, axis]


class OverlapScratch(NamedTuple):
    """The working arrays of one thread."""

    # The first four are working copies of one pack, which avoid false sharing between threads.
    J: Floats
    variables: Floats
    stream: Words
    retry_stream: Words
    normals: Singles
    uniforms: Singles
    drawn_vectors: Floats  # [bag in the batch, concatenated coordinates of its vectors, lane]
    tiles: Floats  # [pattern in the bag, row, lane]
    cluster_cdf: Floats  # see `update_cluster_cdf`
    J_buffer: Floats  # has the shape of `J`
