"""The interface of an averaging method: `Averaging` for Python, and `Averager` for kernels."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache, cached_property
from types import FunctionType
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import numpy as np

from fastar.compiler import BoundRule
from fastar.compiler.kernel_interface import RuleFunctionTable
from fastar.engines.field_distribution import FieldDistributions
from fastar.engines.flow.equation import Averages, FlowEvaluation, mix_clusters
from fastar.engines.sampling.antithetic import AxisSymmetries
from fastar.model import Model
from fastar.model.state.coordinates import count_coordinates
from fastar.numerics.cancellation import CancellationFlag
from fastar.numerics.jit.compilation import compile_methods, kernel, routine
from fastar.numerics.ode.integration import SolverOptions
from fastar.problem import Arrays

# Nodes u_i, each with a, b and c such that f(u) − f(0) ≈ Σ_i (a u + b u² + c u³) f(u_i).
Stencil = tuple[tuple[float, float, float, float], ...]
STATELESS_EPOCH = -1  # see `Averager.begin_epoch`
_DEFAULT_SAMPLE_COUNT = 2**20  # the standard error of their mean is 0.1% of the standard deviation


class Averager(Protocol):
    """The compiled side of an `Averaging`: a named tuple with these members."""

    @property
    def is_sampled(self) -> bool:
        """See `Averaging.is_sampled`."""

    @property
    def part_count(self) -> int:
        """See `Averaging.part_count`."""

    @property
    def stage_part_count(self) -> int:
        """The number of parts that suffices for the change of the rates within a step."""

    def begin_epoch(self, epoch: int, alpha: float, distributions: FieldDistributions) -> bool:
        """Select the samples of `epoch` before a step. Return whether the averages have changed.

        With `STATELESS_EPOCH`, the averages do not depend on the states of earlier calls.
        """

    @property
    def max_explicit_step(self) -> float:
        """The largest step size of the explicit method, in ln(1 + α)."""

    def compute_cluster_averages(
        self, distributions: FieldDistributions, part_count: int, out: Averages
    ) -> None:
        """Set `out` to the averages of each cluster of nonzero weight, over `part_count` parts.

        A slow method returns early once its cancellation flag is set, and `out` is then invalid.
        """


compile_methods(
    begin_epoch=lambda self, epoch, alpha, distributions: self.instance_class.begin_epoch,
    compute_cluster_averages=lambda self, distributions, part_count, out: (
        self.instance_class.compute_cluster_averages
    ),
)


@routine
def compute_averages(averager: Averager, part_count: int, evaluation: FlowEvaluation) -> None:
    """Set the cluster and block averages of `evaluation`, over the first `part_count` parts."""
    averager.compute_cluster_averages(
        evaluation.distributions, part_count, evaluation.cluster_averages
    )
    if not evaluation.distributions.inputs.is_standard_normal:
        mix_clusters(
            evaluation.distributions, evaluation.cluster_averages, evaluation.block_averages
        )


class Precision(NamedTuple):
    """The tolerances and step sizes that suit the error of a method's averages.

    That error is roundoff for an exact method, and sampling noise otherwise. All values but
    `horizons` are relative.
    """

    # The `rtol` of a spec that gives none. It is small enough that step errors do not matter.
    default_rtol: float
    # The tolerance of one step, divided by `rtol`. Below 1, since the steps' errors accumulate.
    step_tolerance_factor: float
    # The rate of an overlap asymmetry is proportional to it, but the error of the averages is not.
    # So below this asymmetry, the rate is computed as a difference in which that error cancels.
    small_asymmetry: float
    # The least asymmetry for which that difference is precise. For a smaller one it is interpolated
    # from the nodes of `stencil`, which are in units of this.
    amplified_asymmetry: float
    # A larger `amplified_asymmetry` needs a higher degree, to bound the interpolation error.
    stencil: Stencil
    # The steps of a Jacobian's finite differences: at the boundary of the feasible states, where
    # the truncation error is of first order, and in the interior, where it is of second order. Each
    # balances the truncation error against the error of the averages.
    difference_steps: tuple[float, float]
    # The same for a forward difference, as in root finding and the diffusion.
    forward_difference_step: float
    # The residual and the Newton step at which a fixed point is accepted. It must be attainable
    # despite the error of the averages.
    root_tolerance: float
    # Closer fixed points are merged. Above `root_tolerance`, so that none is reported twice.
    min_root_distance: float
    # A trajectory that moves less in two decades of α is at rest. Well above `default_rtol`, so
    # that numerical error does not count as motion.
    rest_tolerance: float
    # The bisection for a threshold ends here, since the error of the averages would decide further
    # steps.
    min_bracket_width: float
    # The α at which a trajectory's asymptotic behaviour is classified. Transients are long near a
    # threshold, so each further value is tried if the one before was inconclusive.
    horizons: tuple[float, ...]


class Averaging(ABC):
    """The averages of one model by one method. Construction compiles nothing.

    `sample_count` is the number of bags in one evaluation. The defaults are those of a
    deterministic method that runs on one thread.
    """

    name: ClassVar[str]
    precision: ClassVar[Precision]
    # Whether the averages are random estimates, which change with the epoch and the repeat.
    is_sampled: ClassVar[bool] = False
    repeat_count: ClassVar[int] = 1  # independent solutions, whose scatter gives the error
    evaluations_per_log_time: ClassVar[int]  # of a typical trajectory, per unit of ln(1 + α)

    def __init__(self, model: Model, samples: int | None, seed: int) -> None:
        self.model, self.sample_count, self.seed = model, samples or _DEFAULT_SAMPLE_COUNT, seed

    def replace_sample_count(self, samples: int) -> Self:
        """Return a copy that uses `samples` bags in one evaluation."""
        return type(self)(self.model, samples, self.seed)

    def replace_model(self, model: Model) -> Self:
        """Return a copy for a `model` that differs only in values, without validating it again."""
        other = type(self)(model, self.sample_count, self.seed)
        other.bound = self.bound.copy_with_model(model)
        return other

    def split_samples(self, samples: int | None, default: int) -> Self:
        """Return a copy with one repeat's share of `samples`, or with `default` if that is None."""
        return self.replace_sample_count(-(-samples // self.repeat_count) if samples else default)

    @cached_property
    def bound(self) -> BoundRule:
        """The rule, bound to the model."""
        return BoundRule(self.model)

    @abstractmethod
    def get_unsupported_reason(self) -> str | None:
        """Return why this method does not support the model, or None if it does."""

    @property
    @abstractmethod
    def seconds_per_evaluation(self) -> float:
        """The estimated time of one evaluation on the reference CPU."""

    @property
    def part_count(self) -> int:
        """The number of equal subsets of the samples. The first few give a cheaper estimate."""
        return 1

    @property
    def max_threads(self) -> int:
        """The number of threads that one evaluation can use."""
        return 1

    @property
    def scratch_bytes(self) -> int:
        """The size of the scratch arrays of one evaluation."""
        return 0

    @property
    def sampling_error(self) -> float:
        """The relative sampling error of one evaluation."""
        return 0.0

    @property
    @abstractmethod
    def resolution(self) -> float:
        """The smallest squared angle that the averages resolve."""

    @property
    @abstractmethod
    def rule(self) -> RuleFunctionTable:
        """The functions that the method calls, and the formula for ε_g. Access compiles them."""

    @abstractmethod
    def get_solver_options(self, rtol: float) -> SolverOptions:
        """Return the options of the ODE solver for the tolerance `rtol`."""

    def create_sampling_state(self, repeat: int) -> Arrays:
        """Return the state that `repeat` keeps between evaluations, which a checkpoint holds."""
        return {}

    def invalidate_plan(self, sampling_state: Arrays) -> None:  # noqa: B027 (optional)
        """Mark the sampling plan in `sampling_state` as outdated, after the rule has changed."""

    def get_noiseless_symmetries(self, sampling_state: Arrays) -> AxisSymmetries:
        """Return the symmetries whose asymmetry has a rate above the noise, however small it is."""
        return AxisSymmetries(*np.zeros((2, count_coordinates(self.model)), np.int64))

    @abstractmethod
    def open_averager(
        self, sampling_state: Arrays, threads: int, cancellation: CancellationFlag
    ) -> AbstractContextManager[Any]:
        """Return a context that gives an `Averager` on `sampling_state`, for up to `threads`."""


def specialize_kernel(function: Callable[..., Any], averager: Averager) -> Callable[..., Any]:
    """Return the routine `function` as a kernel for arguments that hold this type of `averager`.

    Two signatures of one kernel can corrupt its cache index. Cache files are named after a
    function's qualified name, so each type gets a copy of `function` with a name of its own.
    """
    return _make_kernel(function, type(averager).__name__)


@cache
def _make_kernel(function: Callable[..., Any], suffix: str) -> Callable[..., Any]:
    copy = FunctionType(function.__code__, function.__globals__)
    copy.__qualname__ = f"{function.__qualname__}_{suffix}"
    return kernel(copy)
