"""The kernel that steps replicas and records their states."""

from typing import Any, NamedTuple

import numpy as np

from fastar.engines.diffusion.step import DiffusionWorkspace, take_step
from fastar.engines.simulation.kernel_config import KernelConfig, WorkAssignment
from fastar.engines.simulation.records import Records
from fastar.engines.status import DIVERGED, FAILED, OK
from fastar.model.state.divergence import evaluate_divergence_threshold
from fastar.model.state.state import compute_size, copy_state, select_state
from fastar.numerics.arrays import Floats
from fastar.numerics.jit.compilation import routine
from fastar.numerics.jit.memory import PerThread, copy_array, dereference_tuple, get_tuple_address
from fastar.numerics.jit.parallel import run_in_parallel

# Of the divergence threshold, so about 1e6 times the initial size. If a step fails at a larger
# size, the state is diverging in finite time.
_BLOWUP_FRACTION = 1e-14


class StepLimits(NamedTuple):
    """The limits on the steps of every replica."""

    breakpoints: Floats  # the values of α at which the flow may jump, and then inf
    max_step: float  # relative to 1 + α
    max_step_count: int  # per replica


class ReplicaRows(NamedTuple):
    """The saved states of a job's replicas."""

    rows: Floats  # [replica, :]: each `ReplicaState.row`


@routine
def advance_replicas(
    limits: StepLimits,
    config: KernelConfig,
    replica_rows: ReplicaRows,
    records: Records,
    assignment: WorkAssignment,
    workspace: PerThread,
) -> None:
    """Advance the replicas of `assignment`. `specialize_kernel` makes this a kernel."""
    scratch = PerThread(
        get_tuple_address(workspace.first), workspace.thread_count, workspace.stride
    )
    shared = get_tuple_address(config), limits, replica_rows, get_tuple_address(records), assignment
    run_in_parallel(_advance_by_address, shared, len(assignment.unit_indices), scratch)


@routine
def _advance_by_address(
    config: Any,
    limits: StepLimits,
    replica_rows: ReplicaRows,
    records: Any,
    assignment: WorkAssignment,
    i: int,
    workspace: Any,
) -> None:
    _advance_replica(
        limits,
        dereference_tuple(config),
        replica_rows,
        dereference_tuple(records),
        assignment,
        i,
        dereference_tuple(workspace),
    )


@routine
def _advance_replica(
    limits: StepLimits,
    config: KernelConfig,
    replica_rows: ReplicaRows,
    records: Records,
    assignment: WorkAssignment,
    i: int,
    workspace: DiffusionWorkspace,
) -> None:
    """Step and record replica `i` of `assignment`, until it ends or its budget is spent."""
    replica = assignment.unit_indices[i]
    replica_state = workspace.replica_state
    record_count = len(config.record_bags)
    copy_array(replica_rows.rows[replica], replica_state.row)
    scalars, states = replica_state.scalars[0], records.states
    last_step = scalars.step_count + assignment.bag_budget
    while records.next_record[replica] < record_count and scalars.step_count < last_step:
        record = records.next_record[replica]
        record_alpha = config.record_bags[record] * config.rule.L / config.N
        if scalars.alpha >= record_alpha:
            copy_state(replica_state.state, select_state(states, (replica, record)))
            records.next_record[replica] = records.record_count[replica] = record + 1
            continue
        scalars.h = min(scalars.h, limits.max_step * (1 + scalars.alpha))
        max_alpha = min(
            record_alpha,
            limits.breakpoints[np.searchsorted(limits.breakpoints, scalars.alpha, "right")],
        )
        status = take_step(config, workspace, config.first_replica + replica, max_alpha)
        if config.cancellation.is_set():
            return
        threshold = evaluate_divergence_threshold(config.divergence_threshold, scalars.alpha)
        if compute_size(replica_state.state) / threshold > (
            _BLOWUP_FRACTION if status == FAILED else 1
        ):
            status = DIVERGED
        elif scalars.step_count > limits.max_step_count:
            status = FAILED
        if status != OK:
            records.status[replica], records.next_record[replica] = status, record_count
        copy_array(replica_state.row, replica_rows.rows[replica])
        records.work_done[replica] += config.rule.L
