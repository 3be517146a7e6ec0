"""The weight-space engine: its cost model, the allocation of its arrays and its datasets."""

import math
from functools import cached_property

import numpy as np

from fastar.compiler.tiles import ABSENT
from fastar.engines.simulation.engine import PerPatternEngine, describe_random_buffer
from fastar.engines.simulation.experiment import Experiment, get_block_sizes
from fastar.engines.simulation.kernel_config import KernelConfig, has_long_bags
from fastar.engines.simulation.weight_space.arrays import (
    WeightReplicas,
    WeightScratch,
    split_vectors,
)
from fastar.engines.simulation.weight_space.frames import count_build_steps
from fastar.engines.simulation.weight_space.kernel import (
    advance_replicas,
    advance_with_features,
    estimate_step_work,
)
from fastar.engines.simulation.weight_space.patterns import count_bags_per_fill
from fastar.engines.simulation.weight_space.windows import WINDOW_SIZE, compute_window_positions
from fastar.engines.status import OK
from fastar.model.state import Students
from fastar.model.state.coordinates import count_coordinates
from fastar.numerics.arrays import Floats, Integers
from fastar.numerics.jit.memory import PerThread, allocate_aligned, allocate_per_thread, round_up
from fastar.numerics.jit.vector import LANES
from fastar.numerics.random.streams import STREAM_SHAPE
from fastar.numerics.random.variates import NORMAL_CHUNK_SIZE, SIGN_CHUNK_SIZE, UNIFORM_CHUNK_SIZE
from fastar.problem import Arrays


class WeightSpace(PerPatternEngine):
    """Simulates each replica on explicit N-vectors. It supports every experiment."""

    name, replicas_per_unit, tile_width = "weights", 1, 1
    kernel = staticmethod(advance_replicas)
    kernel_with_features = staticmethod(advance_with_features)
    end_state_fields = (
        "vectors",
        "variables",
        "window_products",
        "build_steps_done",
        "tracked_teachers",
        "streams",
        "batch_streams",
    )

    def __init__(self, experiment: Experiment) -> None:
        super().__init__(experiment)
        model = self.model
        self._block_sizes = get_block_sizes(model, self.N).astype(np.int64)
        self._block_edges = np.concatenate([[0], np.cumsum(-(-self._block_sizes // LANES))])
        self._padded_N = int(self._block_edges[-1]) * LANES
        self.bags_per_batch = count_bags_per_fill(model.L, self._padded_N)
        if self._uses_windows and self.bags_per_batch * model.L < 2 * WINDOW_SIZE:
            # Extend a short batch so that all its windows are full.
            self.bags_per_batch = math.lcm(self.bags_per_batch, max(WINDOW_SIZE // model.L, 1))
        self.seconds_per_pattern = 1e-9 * self._estimate_pattern_nanoseconds()
        teacher_vector_count = model.teachers.count_vectors() * (3 + 4 * model.has_drift)
        self.bytes_per_replica = (
            8
            * self._padded_N
            * (teacher_vector_count + 2 * model.K + self.bags_per_batch * model.L)
        )
        tracked_teachers = model.teachers.tracked_vectors
        vector_count = model.K + model.teachers.count_vectors() + len(tracked_teachers)
        other_words = (
            round_up(model.variable_count, LANES)
            + 2 * LANES * STREAM_SHAPE[0]
            + 1  # build_steps_done
            + tracked_teachers.size
        )
        self._window_shape = round_up(WINDOW_SIZE + model.K + model.M, 4), WINDOW_SIZE
        self.max_end_state_words = (
            vector_count * self._padded_N + math.prod(self._window_shape) + other_words
        )

    @cached_property
    def _uses_windows(self) -> bool:
        """Whether patterns are learned in windows (see windows.py).

        That requires that only steps along patterns change a vector, and that the rule reads only
        fields, of the same teachers for every pattern. It gains nothing for K = M = 1 without
        `bag`.
        """
        model, shape = self.model, self.experiment.bound.shape
        only_steps_along_patterns = not (
            model.sphere or model.has_drift or model.has_decay or shape.sets_dJ
        )
        reads_only_fields = shape.rows.Q == ABSENT and model.teachers.are_exchangeable
        return (
            only_steps_along_patterns
            and reads_only_fields
            and (model.K + model.M > 2 or bool(model.rule.bag))
        )

    def _estimate_pattern_nanoseconds(self) -> float:
        """Return the time per pattern, from a fit to timings on the reference CPU."""
        model, data = self.model, self.model.data
        K, M = model.K, model.M
        if self._uses_windows:
            base_cost = 40 + 4 * (K + M) + self.N * (0.42 + 0.075 * K + 0.035 * M)
        else:
            base_cost = 25 + 4 * (K + M) + self.N * (0.55 + 0.2 * K + 0.06 * M)
        if not self.experiment.has_optional_features:
            return base_cost
        pass_count = 2 * K * model.sphere + K * K * self.experiment.bound.shape.sets_dJ
        pass_count += (2 + M) * (not data.is_standard_normal)
        drift_cost = M * (self._padded_N * (1.2 + 0.4 * M) + data.block_count * 20 * (1 + M))
        return base_cost + 0.1 * pass_count * self._padded_N + drift_cost * model.has_drift

    @property
    def overhead_seconds(self) -> float:
        experiment, N, K = self.experiment, self.N, self.model.K
        coordinate_count = count_coordinates(self.model)
        build_seconds = 3e-10 * N * (self.model.teachers.count_frame_axes() + K + 2) ** 2
        test_seconds = 1e-9 * experiment.binary_test_count * (0.1 * coordinate_count * N + 20)
        record_seconds = 3e-10 * N * K * coordinate_count + test_seconds
        return (
            super().overhead_seconds + build_seconds + len(experiment.record_bags) * record_seconds
        )

    def create_units(self, config: KernelConfig, start: Students) -> WeightReplicas:
        replica_count, tracked_teachers = len(start.J), self.model.teachers.tracked_vectors
        vector_count = config.K + len(config.teachers.B) + len(tracked_teachers)
        vector_shape = self._padded_N // LANES, LANES
        streams, batch_streams, auxiliary_streams = allocate_aligned(
            (3, replica_count, *STREAM_SHAPE), np.uint64
        )
        return WeightReplicas(
            vectors=allocate_aligned((replica_count, vector_count, *vector_shape)),
            variables=np.pad(start.variables, ((0, 0), (0, -self.model.variable_count % LANES))),
            window_products=np.zeros((replica_count, *self._window_shape)),
            window_positions=compute_window_positions(
                self.bags_per_batch, self.model.L, WINDOW_SIZE if self._uses_windows else 1
            ),
            block_edges=self._block_edges.copy(),
            padding_masks=(np.arange(LANES) <= (self._block_sizes[:, None] - 1) % LANES).astype(
                np.float32
            ),
            frames=allocate_aligned((replica_count, start.J.shape[-1], *vector_shape)),
            build_steps_done=np.zeros(replica_count, np.int64),
            initial_coordinates=start.J.swapaxes(1, 2).copy(),
            tracked_teachers=np.tile(tracked_teachers, (replica_count, 1, 1)),
            streams=streams,
            batch_streams=batch_streams,
            auxiliary_streams=auxiliary_streams,
            tests_done=np.zeros(replica_count, np.int64),
            eps_test=np.full(
                (replica_count, len(config.record_bags) if config.binary_test_count else 0), np.nan
            ),
        )

    def allocate_scratch(
        self, config: KernelConfig, units: WeightReplicas, thread_count: int
    ) -> PerThread:
        rule, pattern_count = config.rule, config.bags_per_batch * config.rule.L
        model, (_, vector_count, *vector_shape) = self.model, units.vectors.shape
        mutable_vector_count = vector_count if model.has_drift else config.K
        return allocate_per_thread(
            thread_count,
            WeightScratch,
            inputs=describe_random_buffer(pattern_count * self._padded_N + SIGN_CHUNK_SIZE, LANES),
            normals=describe_random_buffer(
                pattern_count * (rule.normals + self.spike_count) + NORMAL_CHUNK_SIZE, LANES
            ),
            uniforms=describe_random_buffer(
                pattern_count * rule.uniforms + UNIFORM_CHUNK_SIZE, LANES
            ),
            clusters=((pattern_count,), np.int64),
            pattern_buffer=describe_random_buffer(self._padded_N, SIGN_CHUNK_SIZE),
            along=((config.K, units.tracked_teachers.shape[1]), np.float64),
            stream=(STREAM_SHAPE, np.uint64),
            tiles=((rule.L, rule.rows.total, 1), np.float64),
            deferred_steps=((pattern_count + WINDOW_SIZE, config.K), np.float64),
            variables=(units.variables.shape[1:], np.float64),
            window_products=(self._window_shape, np.float64),
            rollback_vectors=(
                (mutable_vector_count * has_long_bags(config), *vector_shape),
                np.float64,
            ),
            cluster_cdf=((model.data.cluster_count, 1), np.float64),
            teacher_shifts=((model.M,), np.float64),
            spike_normals=describe_random_buffer(self.spike_count, NORMAL_CHUNK_SIZE),
            mixing_column=((config.K, LANES), np.float64),
            drift_axes=((2 * model.M * model.has_drift, *vector_shape), np.float64),
        )

    def count_total_work(self, config: KernelConfig, units: WeightReplicas) -> int:
        work_per_build_step, work_per_record = estimate_step_work(config, units)
        recording_work = len(config.record_bags) * (work_per_record + config.binary_test_count)
        return (
            count_build_steps(config, units) * work_per_build_step
            + super().count_total_work(config, units)
            + recording_work
        )

    def get_checkpoint_arrays(self, config: KernelConfig, units: WeightReplicas) -> Arrays:
        """Return the arrays without unbuilt vectors, and without `frames` once all are built."""
        max_steps_done = units.build_steps_done.max()
        is_building = units.build_steps_done.min() < count_build_steps(config, units)
        frames = units.frames[:, : max_steps_done if is_building else 0]
        vectors = units.vectors[:, : None if max_steps_done > units.frames.shape[1] else 0]
        return units._replace(vectors=vectors, frames=frames)._asdict()

    def get_tracked_teachers(self, units: WeightReplicas) -> Floats:
        return units.tracked_teachers

    def get_kernel_errors(self, units: WeightReplicas) -> Arrays:
        return {"eps_test": units.eps_test} if self.experiment.binary_test_count else {}

    def get_extra_datasets(
        self, config: KernelConfig, units: WeightReplicas, status: Integers
    ) -> Arrays:
        """Return J and B for `save_weights`, scaled by √N. Non-labelling teachers come first."""
        if not self.experiment.save_weights:
            return {}
        padded = units.vectors.reshape(*units.vectors.shape[:2], self._padded_N)
        blocks = zip(self._block_edges * LANES, self._block_sizes, strict=False)
        vectors = np.concatenate([padded[..., first : first + size] for first, size in blocks], -1)
        J, B, axes = split_vectors(config, (vectors * self.N**0.5).swapaxes(0, 1))
        J[:, status != OK] = np.nan
        B = np.concatenate([axes[: config.teachers.hidden_axis_count], B])
        return {"J": J.swapaxes(0, 1), "B": B.swapaxes(0, 1)}
