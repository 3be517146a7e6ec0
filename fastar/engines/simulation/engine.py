"""Base classes of the simulation engines: a kernel, the arrays it works on, and a cost model."""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from fastar.compiler.kernel_interface import RuleFunctionTable
from fastar.engines.simulation.experiment import Experiment, get_block_sizes
from fastar.engines.simulation.kernel_config import KernelConfig
from fastar.engines.simulation.model_features import OptionalFeatures
from fastar.model.state import Students
from fastar.model.state.divergence import build_divergence_threshold
from fastar.numerics.arrays import Floats, Integers
from fastar.numerics.cancellation import CancellationFlag
from fastar.numerics.jit.memory import PerThread, ShapeAndDtype, round_up
from fastar.numerics.jit.vector import LANES
from fastar.problem import Arrays

# Random numbers drawn at a time, few enough to share the L1 cache with the weights.
RANDOM_BATCH_SIZE = 2048


class SimulationEngine(ABC):
    """A method of simulating an `Experiment`.

    A *unit* is the group of replicas that one thread advances together. An engine holds the state
    of all units of a job in one named tuple of arrays, `units`.
    """

    name: ClassVar[str]
    replicas_per_unit: ClassVar[int]
    tile_width: ClassVar[int] = LANES
    kernel: ClassVar[Any]  # takes (config, units, records, assignment, scratch)
    # The fields of `units` from which a run to a later end resumes. Result files store them in this
    # order.
    end_state_fields: ClassVar[tuple[str, ...]] = ()
    max_end_state_words = 0  # upper bound on their size for one replica, in 64-bit words

    bags_per_batch: int  # bags whose random numbers are drawn together
    seconds_per_pattern: float  # estimated, for one replica of a full unit
    bytes_per_replica: int

    def __init__(self, experiment: Experiment) -> None:
        self.experiment, self.model, self.N = experiment, experiment.model, experiment.N

    def get_unsupported_reason(self) -> str | None:
        """Return why this engine cannot run the experiment, or None if it can."""
        return None

    @property
    def seconds_per_bag(self) -> float:
        """The estimated time for one unit to learn one bag."""
        return self.seconds_per_pattern * self.model.L * self.replicas_per_unit

    @property
    def overhead_seconds(self) -> float:
        """The estimated time that one unit spends on everything but learning."""
        return self.replicas_per_unit * self.experiment.measurement_seconds

    @property
    def bag_count(self) -> int:
        """The number of bags that each unit learns."""
        return int(self.experiment.record_bags[-1])

    def get_rule_functions(self) -> RuleFunctionTable:
        """Return the compiled functions of the rule that the kernel calls."""
        roles = ["step", "bag"] + ["error"] * (self.experiment.binary_test_count > 0)
        return self.experiment.bound.get_function_table(*roles, width=self.tile_width)

    def create_config(self, first_replica: int) -> KernelConfig:
        """Return the kernel's configuration for a job whose replicas begin at `first_replica`."""
        experiment, model = self.experiment, self.model
        return KernelConfig(
            rule=self.get_rule_functions(),
            seed=experiment.seed,
            first_replica=first_replica,
            N=self.N,
            K=model.K,
            block_sizes=get_block_sizes(model, self.N).astype(np.int64),
            teacher_scales=np.sqrt(model.data.teacher_shares),
            teachers=model.teachers.build_labelling_teachers(),
            has_binary_inputs=experiment.has_binary_inputs,
            binary_test_count=experiment.binary_test_count,
            record_bags=experiment.record_bags,
            bags_per_batch=self.bags_per_batch,
            divergence_threshold=build_divergence_threshold(model, experiment.start),
            cancellation=CancellationFlag.create(),
        )

    @abstractmethod
    def create_units(self, config: KernelConfig, start: Students) -> Any:
        """Return the initial `units`, from the students `start` of each replica."""

    @abstractmethod
    def allocate_scratch(self, config: KernelConfig, units: Any, thread_count: int) -> PerThread:
        """Return the kernel's scratch arrays for `thread_count` threads."""

    def build_kernel_call(self, *arguments: Any) -> tuple[Any, ...]:
        """Return the kernel for this experiment, followed by `arguments` and any that it adds."""
        return self.kernel, *arguments

    def count_total_work(self, config: KernelConfig, units: Any) -> int:
        """Return the total work of one unit, where learning one pattern counts as 1."""
        return self.bag_count * config.rule.L

    def get_checkpoint_arrays(self, config: KernelConfig, units: Any) -> Arrays:
        """Return the arrays of `units`, each possibly without a tail that has its initial value."""
        return units._asdict()

    def get_tracked_teachers(self, units: Any) -> Floats | None:
        """Return each replica's tracked teachers, or None if they are those of the model."""
        return None

    def get_kernel_errors(self, units: Any) -> Arrays:
        """Return the errors that the kernel has measured itself, by dataset name."""
        return {}

    def get_extra_datasets(self, config: KernelConfig, units: Any, status: Integers) -> Arrays:
        """Return the datasets that only this engine provides, given each replica's `status`."""
        return {}


class PerPatternEngine(SimulationEngine):
    """An engine that applies the rule to every pattern: overlap space or weight space."""

    kernel_with_features: ClassVar[Any]  # takes `features`, then the arguments of `kernel`

    @cached_property
    def features(self) -> OptionalFeatures | None:
        """The model's optional features, or None if it uses none."""
        return (
            OptionalFeatures.from_experiment(self.experiment)
            if self.experiment.has_optional_features
            else None
        )

    @property
    def spike_count(self) -> int:
        """The number of normal variates that one pattern needs for the spikes."""
        return len(self.features.spike_amplitudes) if self.features else 0

    def build_kernel_call(self, *arguments: Any) -> tuple[Any, ...]:
        if self.features is None:
            return super().build_kernel_call(*arguments)
        return self.kernel_with_features, self.features, *arguments


def describe_random_buffer(count: int, chunk_size: int) -> ShapeAndDtype:
    """Return the shape and dtype of a buffer for `count` variates, drawn `chunk_size` at a time."""
    return (round_up(count, chunk_size),), np.float32
