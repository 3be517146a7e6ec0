"""The output of a simulation kernel: progress, recorded states and each replica's status."""

import math
from typing import NamedTuple, Self

import numpy as np

from fastar.engines.simulation.kernel_config import KernelConfig, get_divergence_threshold
from fastar.engines.status import DIVERGED, FAILED, OK
from fastar.model import Model
from fastar.model.state import State
from fastar.numerics.arrays import Integers
from fastar.numerics.jit.compilation import inline
from fastar.problem import Arrays


class Records(NamedTuple):
    """The arrays that a kernel writes. A *record* is the state at one of the output values of α."""

    # For each unit:
    bags_learned: Integers
    work_done: Integers  # learning one pattern counts as 1
    next_record: Integers  # equals the number of records once the unit has finished
    # For each replica:
    record_count: Integers  # records written, all of them while the status was OK
    status: Integers
    failure_bag: Integers  # the bag at which the replica failed or diverged
    states: State  # [replica, record]

    @classmethod
    def allocate(cls, model: Model, unit_count: int, replica_count: int, record_count: int) -> Self:
        """Return the records of a job that has not started. All states are NaN."""
        bags_learned, work_done, next_record = np.zeros((3, unit_count), np.int64)
        written_count, status, failure_bag = np.zeros((3, replica_count), np.int64)
        states = State.full(model, np.nan, replica_count, record_count)
        return cls(bags_learned, work_done, next_record, written_count, status, failure_bag, states)

    def get_checkpoint_arrays(self, replica_count: int, record_count: int) -> Arrays:
        """Return all arrays by name, with the states cut to `replica_count` × `record_count`."""
        arrays = self._asdict()
        states = arrays.pop("states").select(np.s_[:replica_count, :record_count])
        return arrays | {f"states.{name}": array for name, array in states._asdict().items()}


@inline
def check_replica(
    config: KernelConfig, records: Records, replica: int, bag: int, squared_norm: float
) -> bool:
    """Update the status of `replica` after `bag` bags, and return whether it is still OK.

    `squared_norm` is Σ Q_kk or a sum of squared fields, plus the squared variables. The replica has
    failed if it is NaN, and has diverged if it reaches the divergence threshold.
    """
    if records.status[replica] == OK and not squared_norm < get_divergence_threshold(config, bag):
        records.status[replica] = FAILED if math.isnan(squared_norm) else DIVERGED
        records.failure_bag[replica] = bag
    return records.status[replica] == OK
