"""The overlap-space engine: its cost model, its limits and the allocation of its arrays."""

import numpy as np

from fastar.engines.simulation.engine import (
    RANDOM_BATCH_SIZE,
    PerPatternEngine,
    describe_random_buffer,
)
from fastar.engines.simulation.experiment import Experiment, find_sufficient_N, get_block_sizes
from fastar.engines.simulation.kernel_config import KernelConfig
from fastar.engines.simulation.overlap_space.arrays import OverlapScratch, ReplicaPacks
from fastar.engines.simulation.overlap_space.kernel import advance_packs, advance_with_features
from fastar.model.state import Students
from fastar.model.state.coordinates import split_into_blocks
from fastar.numerics.arrays import Floats
from fastar.numerics.jit.memory import PerThread, allocate_aligned, allocate_per_thread
from fastar.numerics.jit.vector import LANES
from fastar.numerics.random.streams import STREAM_SHAPE, StreamPurpose, seed_streams
from fastar.numerics.random.variates import NORMAL_CHUNK_SIZE, UNIFORM_CHUNK_SIZE


class OverlapSpace(PerPatternEngine):
    """Simulates packs of `LANES` replicas. The last pack is padded with discarded replicas."""

    name, replicas_per_unit = "overlaps", LANES
    kernel, kernel_with_features = staticmethod(advance_packs), staticmethod(advance_with_features)
    end_state_fields = "J", "variables", "streams", "retry_streams"

    def __init__(self, experiment: Experiment) -> None:
        super().__init__(experiment)
        model, block_count = self.model, self.model.data.block_count
        initial_axis_count = model.teachers.count_frame_axes() + model.K
        self._vectors_per_bag = vectors_per_bag = model.L * (1 + model.M * model.has_drift)
        self._frame_dimension = initial_axis_count + vectors_per_bag
        # Each drawn vector has one more axis than the one before it.
        self._coordinates_per_bag = block_count * (
            vectors_per_bag * initial_axis_count + vectors_per_bag * (vectors_per_bag + 1) // 2
        )
        self.bags_per_batch = max(RANDOM_BATCH_SIZE // (LANES * self._coordinates_per_bag), 1)
        self.seconds_per_pattern = 1e-9 * self._estimate_pattern_nanoseconds()
        self.bytes_per_replica = (
            16 * model.K * block_count * self._frame_dimension + 12 * self._coordinates_per_bag
        )
        state_size = model.K * block_count * self._frame_dimension + model.variable_count
        self.max_end_state_words = state_size + 2 * STREAM_SHAPE[0]

    def _estimate_pattern_nanoseconds(self) -> float:
        """Return the time per pattern and replica, from a fit to timings on the reference CPU."""
        model, data = self.model, self.model.data
        K, M, L = model.K, model.M, model.L
        learning_cost = self._coordinates_per_bag / L * (1.0 + 0.33 * K + 0.1 * M)
        base_cost = 3 + learning_cost + 0.085 * K**3 / L * data.block_count
        if not self.experiment.has_optional_features:
            return base_cost
        pass_count = 2 * K * model.sphere + K * K * self.experiment.bound.shape.sets_dJ
        pass_count += (1 + M) * (not data.is_standard_normal) + M * M * model.has_drift
        return base_cost + 0.15 * pass_count * self._coordinates_per_bag / self._vectors_per_bag

    def get_unsupported_reason(self) -> str | None:
        model, teacher_feature = self.model, self.model.teachers.weight_space_feature
        is_too_small = get_block_sizes(model, self.N).min() < self._frame_dimension
        min_N = is_too_small and find_sufficient_N(model, self._frame_dimension)
        reasons = {
            "±1 inputs need": self.experiment.has_binary_inputs,
            "save_weights needs": self.experiment.save_weights,
            f"{teacher_feature} needs": teacher_feature,
            f"N < {min_N} needs": is_too_small,
        }
        return next((f"{reason} 'weights'" for reason, applies in reasons.items() if applies), None)

    def create_config(self, first_replica: int) -> KernelConfig:
        config = super().create_config(first_replica)
        # One block needs no interleaving. Skip the copy, since an ensemble may be large.
        if self.model.data.block_count == 1:
            return config
        B = _interleave_blocks(split_into_blocks(config.teachers.B, self.model))
        return config._replace(teachers=config.teachers._replace(B=B))

    def create_units(self, config: KernelConfig, start: Students) -> ReplicaPacks:
        pack_count, block_count = len(start.J) // LANES, self.model.data.block_count
        initial_J = _group_into_packs(_interleave_blocks(start.J))
        J = allocate_aligned((pack_count, config.K, block_count * self._frame_dimension, LANES))
        variables = allocate_aligned((pack_count, self.model.variable_count, LANES))
        J[:, :, : initial_J.shape[2]], variables[:] = initial_J, _group_into_packs(start.variables)
        streams, retry_streams = allocate_aligned((2, pack_count, *STREAM_SHAPE), np.uint64)
        seed_streams(streams, config.seed, int(StreamPurpose.PATTERNS), config.first_replica, True)
        seed_streams(
            retry_streams, config.seed, int(StreamPurpose.RETRIES), config.first_replica, True
        )
        tracked_teachers = np.ascontiguousarray(
            split_into_blocks(self.model.teachers.tracked_vectors, self.model)
        )
        return ReplicaPacks(J, variables, streams, retry_streams, tracked_teachers)

    def allocate_scratch(
        self, config: KernelConfig, units: ReplicaPacks, thread_count: int
    ) -> PerThread:
        rule, bags_per_batch, data = config.rule, config.bags_per_batch, self.model.data
        normals_per_bag = self._coordinates_per_bag + rule.L * (rule.normals + self.spike_count)
        uniforms_per_bag = self._vectors_per_bag * data.block_count + rule.L * rule.uniforms
        return allocate_per_thread(
            thread_count,
            OverlapScratch,
            J=(units.J.shape[1:], np.float64),
            variables=(units.variables.shape[1:], np.float64),
            stream=(STREAM_SHAPE, np.uint64),
            retry_stream=(STREAM_SHAPE, np.uint64),
            normals=describe_random_buffer(
                bags_per_batch * normals_per_bag * LANES, NORMAL_CHUNK_SIZE
            ),
            uniforms=describe_random_buffer(
                bags_per_batch * uniforms_per_bag * LANES, UNIFORM_CHUNK_SIZE
            ),
            drawn_vectors=((bags_per_batch, self._coordinates_per_bag, LANES), np.float64),
            tiles=((rule.L, rule.rows.total, LANES), np.float64),
            cluster_cdf=((data.cluster_count, 1), np.float64),
            J_buffer=(units.J.shape[1:], np.float64),
        )


def _interleave_blocks(vectors: Floats) -> Floats:
    """Return `vectors[..., block, vector, axis]` as [..., vector, interleaved coordinate]."""
    *leading_shape, block_count, vector_count, axis_count = vectors.shape
    by_axis = vectors.swapaxes(-3, -2).mT.copy()  # [..., vector, axis, block]
    return by_axis.reshape(*leading_shape, vector_count, axis_count * block_count)


def _group_into_packs(array: Floats) -> Floats:
    """Return `array[replica, ...]` as [pack, ..., lane]."""
    packs = array.reshape(len(array) // LANES, LANES, *array.shape[1:])
    return packs.transpose(0, *range(2, packs.ndim), 1)
