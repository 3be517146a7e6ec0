"""The overlap-space kernel, which advances packs of replicas and records their states."""

from fastar.engines.simulation.kernel_config import (
    KernelConfig,
    WorkAssignment,
    get_divergence_threshold,
    has_long_bags,
    is_bag_cancelled,
)
from fastar.engines.simulation.model_features import (
    OptionalFeatures,
    add_squares,
    update_cluster_cdf,
)
from fastar.engines.simulation.overlap_space.arrays import OverlapScratch, ReplicaPacks
from fastar.engines.simulation.overlap_space.bags import learn_bag
from fastar.engines.simulation.overlap_space.frames import (
    count_blocks,
    count_teacher_axes,
    dot,
    triangularise,
    view_block,
)
from fastar.engines.simulation.overlap_space.patterns import draw_batch, write_rule_noise
from fastar.engines.simulation.records import Records, check_replica
from fastar.numerics.jit.compilation import kernel, routine
from fastar.numerics.jit.memory import PerThread, copy_vectors
from fastar.numerics.jit.parallel import run_in_parallel
from fastar.numerics.jit.vector import LANES, all_lanes
from fastar.numerics.jit.views import view_lanes


@kernel
def advance_packs(
    config: KernelConfig,
    packs: ReplicaPacks,
    records: Records,
    assignment: WorkAssignment,
    scratch: PerThread,
) -> None:
    """Do `assignment` in parallel over `packs`, for a model without optional features."""
    arguments = config, None, packs, records, assignment
    run_in_parallel(_advance_pack, arguments, len(assignment.unit_indices), scratch)


@kernel
def advance_with_features(
    features: OptionalFeatures,
    config: KernelConfig,
    packs: ReplicaPacks,
    records: Records,
    assignment: WorkAssignment,
    scratch: PerThread,
) -> None:
    """Do `assignment` in parallel over `packs`, for a model with optional `features`."""
    arguments = config, features, packs, records, assignment
    run_in_parallel(_advance_pack, arguments, len(assignment.unit_indices), scratch)


@routine
def _advance_pack(
    config: KernelConfig,
    features: OptionalFeatures | None,
    packs: ReplicaPacks,
    records: Records,
    assignment: WorkAssignment,
    assignment_index: int,
    scratch: OverlapScratch,
) -> None:
    """Advance one pack of `assignment`, working on a copy in `scratch`.

    The copy is committed only between batches, so that the pack resumes with the same random
    numbers.
    """
    pack, record_bags = assignment.unit_indices[assignment_index], config.record_bags
    copy_vectors(packs.J[pack], scratch.J)
    copy_vectors(packs.variables[pack], scratch.variables)
    copy_vectors(packs.streams[pack], scratch.stream)
    copy_vectors(packs.retry_streams[pack], scratch.retry_stream)
    if features is not None:
        update_cluster_cdf(config.rule, 0.0, scratch.cluster_cdf)
    bag = records.bags_learned[pack]
    record = records.next_record[pack]
    bag_in_batch = config.bags_per_batch
    end_bag = bag + assignment.bag_budget
    while record < len(record_bags) and bag < end_bag:
        if bag == record_bags[record]:
            _record_states(config, features, scratch, records, pack, record)
            record += 1
            continue
        if bag_in_batch == config.bags_per_batch:
            if config.cancellation.is_set():
                break
            # Commit before a batch that may be cancelled, or that the run will not complete.
            if has_long_bags(config) or bag + config.bags_per_batch > record_bags[-1]:
                _commit_pack(config, packs, records, pack, bag, record, scratch)
            draw_batch(config, features, scratch)
            bag_in_batch = 0
        write_rule_noise(config, features, bag_in_batch, scratch)
        squared_norm = learn_bag(
            config, features, packs.tracked_teachers, scratch, bag_in_batch, bag
        )
        if is_bag_cancelled(config):
            return
        for b in range(count_blocks(features)):
            triangularise(
                view_block(features, view_lanes(scratch.J), b), count_teacher_axes(config, features)
            )
        bag, bag_in_batch = bag + 1, bag_in_batch + 1
        if not all_lanes(squared_norm < get_divergence_threshold(config, bag)):
            is_any_ok = False
            for lane in range(LANES):
                is_any_ok |= check_replica(
                    config, records, pack * LANES + lane, bag, squared_norm[lane]
                )
            record = record if is_any_ok else len(record_bags)
    if bag_in_batch == config.bags_per_batch:
        _commit_pack(config, packs, records, pack, bag, record, scratch)
    else:  # finished within a batch: a run to a later end resumes from the start of that batch
        records.next_record[pack], records.work_done[pack] = record, bag * config.rule.L


@routine
def _commit_pack(
    config: KernelConfig,
    packs: ReplicaPacks,
    records: Records,
    pack: int,
    bag: int,
    record: int,
    scratch: OverlapScratch,
) -> None:
    """Store the working copies in `scratch` as the state of `pack` at `bag` and `record`."""
    records.bags_learned[pack], records.next_record[pack] = bag, record
    records.work_done[pack] = bag * config.rule.L
    copy_vectors(scratch.J, packs.J[pack])
    copy_vectors(scratch.variables, packs.variables[pack])
    copy_vectors(scratch.stream, packs.streams[pack])
    copy_vectors(scratch.retry_stream, packs.retry_streams[pack])


@routine
def _record_states(
    config: KernelConfig,
    features: OptionalFeatures | None,
    scratch: OverlapScratch,
    records: Records,
    pack: int,
    record: int,
) -> None:
    """Check each replica of `pack`, and write the states of those that are OK to `record`."""
    J, (along, across, variables) = view_lanes(scratch.J), records.states
    K, axis_count = len(J), count_teacher_axes(config, features) + len(J)
    tracked_count, squared_norm = along.shape[-1], 0.0
    for k in range(K):
        squared_norm += dot(J[k], J[k], 0, axis_count * count_blocks(features))
    squared_norm = add_squares(squared_norm, view_lanes(scratch.variables))
    for lane in range(LANES):
        replica = pack * LANES + lane
        if check_replica(config, records, replica, config.record_bags[record], squared_norm[lane]):
            records.record_count[replica] = record + 1
            for i in range(len(scratch.variables)):
                variables[replica, record, i] = scratch.variables[i, lane]
    for b in range(count_blocks(features)):
        block = view_block(features, J, b)
        for k in range(K):
            for j in range(k + 1):
                overlap = dot(block[k], block[j], tracked_count, axis_count)
                for replica in range(pack * LANES, (pack + 1) * LANES):
                    if records.record_count[replica] > record:
                        across[replica, record, b, k, j] = overlap[replica % LANES]
                        for c in range(tracked_count):
                            along[replica, record, b, k, c] = block[k, c][replica % LANES]
