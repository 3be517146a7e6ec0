"""The read-only arguments of a simulation kernel, and cancellation within a bag.

A long bag may take minutes, so it can be cancelled. The kernel keeps a copy of the state from
before such a bag, and rolls back to it.
"""

from collections.abc import Callable
from typing import NamedTuple

from fastar.compiler.kernel_interface import RuleFunctionTable
from fastar.model.state.divergence import DivergenceThreshold, evaluate_divergence_threshold
from fastar.model.teachers import LabellingTeachers
from fastar.numerics.arrays import Floats, Integers, Singles, Words
from fastar.numerics.cancellation import CancellationFlag
from fastar.numerics.jit.compilation import inline

_LONG_BAG_LENGTH = 16  # from this many patterns on, the cost of the rollback copy is negligible
# random numbers between two checks; a multiple of every generator's chunk size
_CANCELLATION_INTERVAL = 2**20


class KernelConfig(NamedTuple):
    """The constants of a job. Kernels store weights as J/√N, so J·J = Q and x = J·ξ."""

    rule: RuleFunctionTable
    seed: int
    first_replica: int
    N: int
    K: int
    block_sizes: Integers  # inputs in each block
    teacher_scales: Floats  # √τ[block]: the factor on the teachers' coordinates in each block
    teachers: LabellingTeachers
    has_binary_inputs: bool
    binary_test_count: int  # ±1 test patterns at each record
    record_bags: Integers  # bags learned at each record
    bags_per_batch: int  # bags whose random numbers are drawn together
    divergence_threshold: DivergenceThreshold
    cancellation: CancellationFlag


class WorkAssignment(NamedTuple):
    """One kernel call: each listed unit finishes, or does the work of `bag_budget` bags."""

    unit_indices: Integers
    bag_budget: int  # a multiple of `bags_per_batch`


@inline
def get_alpha(config: KernelConfig, pattern_count: int) -> float:
    """Return α after `pattern_count` patterns."""
    return pattern_count * (1 / config.N)


@inline
def get_divergence_threshold(config: KernelConfig, bag_count: int) -> float:
    """Return the squared norm at which a replica has diverged after `bag_count` bags."""
    return evaluate_divergence_threshold(
        config.divergence_threshold, get_alpha(config, bag_count * config.rule.L)
    )


@inline
def has_long_bags(config: KernelConfig) -> bool:
    """Return whether bags are long enough to be cancellable."""
    return (config.rule.L >= _LONG_BAG_LENGTH) & (config.bags_per_batch == 1)


@inline
def is_bag_cancelled(config: KernelConfig) -> bool:
    """Return whether to discard the bag in progress. A short bag is always completed."""
    return has_long_bags(config) and config.cancellation.is_set()


@inline
def fill_cancellably(
    config: KernelConfig, fill: Callable[..., None], stream: Words, out: Singles
) -> None:
    """Do `fill(stream, out)` in chunks, and stop early if the bag is cancelled."""
    for start in range(0, len(out), _CANCELLATION_INTERVAL):
        if is_bag_cancelled(config):
            break
        fill(stream, out[start : start + _CANCELLATION_INTERVAL])
