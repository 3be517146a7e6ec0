"""The weight-space kernel, which builds, advances, records and tests replicas."""

from fastar.compiler.kernel_interface import apply_to_lanes, write_context
from fastar.engines.simulation.kernel_config import (
    KernelConfig,
    WorkAssignment,
    get_alpha,
    has_long_bags,
    is_bag_cancelled,
)
from fastar.engines.simulation.model_features import (
    OptionalFeatures,
    add_squares,
    draw_clusters,
    update_cluster_cdf,
)
from fastar.engines.simulation.records import Records, check_replica
from fastar.engines.simulation.weight_space.arrays import (
    ReplicaViews,
    WeightReplicas,
    WeightScratch,
    view_block,
    view_replica,
    view_tiles,
    view_variables,
)
from fastar.engines.simulation.weight_space.bags import (
    learn_bag,
    write_current_overlaps,
    write_fields,
)
from fastar.engines.simulation.weight_space.frames import count_build_steps, run_build_step
from fastar.engines.simulation.weight_space.patterns import (
    draw_batch,
    transform_pattern,
    view_pattern,
)
from fastar.engines.simulation.weight_space.vector_ops import dot, scale_and_add
from fastar.engines.simulation.weight_space.windows import flush_window
from fastar.engines.status import OK
from fastar.numerics.jit.compilation import inline, kernel, routine
from fastar.numerics.jit.memory import PerThread, copy_vectors
from fastar.numerics.jit.parallel import run_in_parallel
from fastar.numerics.jit.views import View, view_lanes
from fastar.numerics.random.streams import StreamPurpose, seed_stream
from fastar.numerics.random.variates import fill_normal, fill_signs


@inline
def estimate_step_work(config: KernelConfig, replicas: WeightReplicas) -> tuple[int, int]:
    """Return the work of one build step and of one record.

    One training pattern or test pattern counts as 1.
    """
    return 1 + replicas.frames.shape[1] // (
        config.K + 2
    ), config.K + replicas.tracked_teachers.shape[1]


@kernel
def advance_replicas(
    config: KernelConfig,
    replicas: WeightReplicas,
    records: Records,
    assignment: WorkAssignment,
    scratch: PerThread,
) -> None:
    """Do `assignment` in parallel over `replicas`, for a model without optional features."""
    arguments = config, None, replicas, records, assignment
    run_in_parallel(_advance_replica, arguments, len(assignment.unit_indices), scratch)


@kernel
def advance_with_features(
    features: OptionalFeatures,
    config: KernelConfig,
    replicas: WeightReplicas,
    records: Records,
    assignment: WorkAssignment,
    scratch: PerThread,
) -> None:
    """Do `assignment` in parallel over `replicas`, for a model with optional `features`."""
    arguments = config, features, replicas, records, assignment
    run_in_parallel(_advance_replica, arguments, len(assignment.unit_indices), scratch)


@routine
def _advance_replica(
    config: KernelConfig,
    features: OptionalFeatures | None,
    replicas: WeightReplicas,
    records: Records,
    assignment: WorkAssignment,
    assignment_index: int,
    scratch: WeightScratch,
) -> None:
    """Advance one replica of `assignment` until it finishes, uses up its budget or is cancelled."""
    replica, record_bags = assignment.unit_indices[assignment_index], config.record_bags
    work_per_build_step, work_per_record = estimate_step_work(config, replicas)
    vectors, stream = view_replica(config, replicas, replica), replicas.streams[replica]
    mutable_vectors = replicas.vectors[replica, : len(scratch.rollback_vectors)]
    variables = scratch.variables
    vector_buffer = view_lanes(replicas.frames)[replica]
    if features is not None:
        update_cluster_cdf(config.rule, 0.0, scratch.cluster_cdf)
    copy_vectors(replicas.variables[replica], variables)
    copy_vectors(replicas.window_products[replica], scratch.window_products)
    bag = records.bags_learned[replica]
    record = records.next_record[replica]
    work_done = records.work_done[replica]
    has_batch = False
    bag_in_batch = bag % config.bags_per_batch
    work_limit = work_done + assignment.bag_budget * config.rule.L
    while replicas.build_steps_done[replica] < count_build_steps(config, replicas):
        if work_done >= work_limit or config.cancellation.is_set():
            break
        run_build_step(config, replicas, replica, scratch.pattern_buffer)
        work_done += work_per_build_step
    while record < len(record_bags) and work_done < work_limit and not config.cancellation.is_set():
        if bag == record_bags[record]:
            if replicas.tests_done[replica] == 0:
                flush_window(config, vectors, scratch, bag_in_batch)
                _record_state(config, vectors, scratch, vector_buffer, records, replica, record)
                work_done += work_per_record
            if config.binary_test_count and records.status[replica] == OK:
                work_done += _evaluate_test_patterns(
                    config, features, replicas, replica, record, work_limit - work_done, scratch
                )
            if replicas.tests_done[replica] == 0:  # no test is incomplete
                record += 1
            continue
        if not has_batch:
            if bag_in_batch == 0:
                copy_vectors(stream, replicas.batch_streams[replica])
            else:  # redraw the batch that an earlier call left incomplete
                copy_vectors(replicas.batch_streams[replica], scratch.stream)
            batch_stream = scratch.stream if bag_in_batch else stream
            draw_batch(config, features, vectors, batch_stream, bag - bag_in_batch, scratch)
        if has_long_bags(config):
            copy_vectors(mutable_vectors, scratch.rollback_vectors)
            copy_vectors(variables, replicas.variables[replica])
        squared_norm = learn_bag(config, features, vectors, stream, scratch, bag_in_batch, bag)
        if is_bag_cancelled(config):  # roll back to the start of the bag
            copy_vectors(scratch.rollback_vectors, mutable_vectors)
            copy_vectors(replicas.variables[replica], variables)
            copy_vectors(replicas.batch_streams[replica], stream)
            scratch.deferred_steps.fill(0.0)
            break
        bag = bag + 1
        work_done = work_done + config.rule.L
        has_batch = bag_in_batch + 1 < config.bags_per_batch
        bag_in_batch = bag_in_batch + 1 if has_batch else 0
        record = (
            record
            if check_replica(config, records, replica, bag, squared_norm)
            else len(record_bags)
        )
    flush_window(config, vectors, scratch, bag_in_batch)
    records.bags_learned[replica] = bag
    records.next_record[replica] = record
    records.work_done[replica] = work_done
    copy_vectors(scratch.window_products, replicas.window_products[replica])
    copy_vectors(variables, replicas.variables[replica])


@routine
def _record_state(
    config: KernelConfig,
    vectors: ReplicaViews,
    scratch: WeightScratch,
    vector_buffer: View,
    records: Records,
    replica: int,
    record: int,
) -> None:
    """Check `replica`, and write its state to `record` if it is OK.

    `vector_buffer` is scratch for K N-vectors: the students' components outside the tracked axes.
    """
    J = vectors.J
    axes = vectors.axes
    block_edges = vectors.block_edges
    states = records.states
    squared_norm = 0.0
    for k in range(config.K):
        squared_norm += dot(J[k], J[k])
    variables = view_variables(config, scratch)
    squared_norm = add_squares(squared_norm, variables)
    if not check_replica(config, records, replica, config.record_bags[record], squared_norm):
        return
    for i in range(len(variables)):
        states.variables[replica, record, i] = variables[i]
    for b in range(len(config.block_sizes)):
        for k in range(config.K):
            student = view_block(block_edges, J[k], b)
            remainder = view_block(block_edges, vector_buffer[k], b)
            for i in range(len(student)):
                remainder[i] = student[i]
            for c in range(len(axes)):
                axis = view_block(block_edges, axes[c], b)
                states.along[replica, record, b, k, c] = along = dot(student, axis)
                scale_and_add(remainder, 1.0, -along, axis)
            for j in range(k + 1):
                states.across[replica, record, b, k, j] = dot(
                    remainder, view_block(block_edges, vector_buffer[j], b)
                )
    records.record_count[replica] = record + 1


@routine
def _evaluate_test_patterns(
    config: KernelConfig,
    features: OptionalFeatures | None,
    replicas: WeightReplicas,
    replica: int,
    record: int,
    pattern_budget: int,
    scratch: WeightScratch,
) -> int:
    """Evaluate up to `pattern_budget` more ±1 test patterns at `record`; return their number.

    At least one is evaluated. After the last, `eps_test` holds the mean error and `tests_done` is
    0.
    """
    rule, tile = config.rule, view_tiles(scratch)[0]
    bag, stream = config.record_bags[record], scratch.stream
    vectors, initial_count = view_replica(config, replicas, replica), replicas.tests_done[replica]
    J, true_teachers = vectors.J, vectors.axes if config.teachers.hidden_axis_count else vectors.B
    if initial_count == 0:
        seed_stream(
            stream, config.seed, StreamPurpose.TESTS, config.first_replica + replica, bag, False
        )
        replicas.eps_test[replica, record] = 0.0
    else:
        copy_vectors(replicas.auxiliary_streams[replica], stream)
    xi, alpha = view_pattern(scratch.pattern_buffer, 0, J), get_alpha(config, bag * rule.L)
    write_context(rule.rows, tile, alpha, 0, 0, view_variables(config, scratch))
    write_current_overlaps(config, vectors, scratch.along, tile)
    error_sum, tested_count = replicas.eps_test[replica, record], initial_count
    end_count = min(initial_count + max(pattern_budget, 1), config.binary_test_count)
    while tested_count < end_count and (
        tested_count == initial_count or not config.cancellation.is_set()
    ):
        fill_signs(stream, scratch.pattern_buffer)
        if features is not None and features.transforms_patterns:
            fill_normal(stream, scratch.spike_normals)
            cluster = int(draw_clusters(rule, alpha, scratch.cluster_cdf, stream)[0])
            tile[rule.rows.cluster] = cluster
            transform_pattern(
                features, vectors, xi, cluster, scratch.spike_normals, scratch.teacher_shifts
            )
        write_fields(J, true_teachers, 0, xi, tile, rule.rows.f)
        apply_to_lanes(rule.error, rule, scratch.tiles, 1)
        error_sum, tested_count = error_sum + tile[rule.rows.result], tested_count + 1
    copy_vectors(stream, replicas.auxiliary_streams[replica])
    replicas.tests_done[replica] = tested_count % config.binary_test_count
    replicas.eps_test[replica, record] = (
        error_sum if replicas.tests_done[replica] else error_sum / tested_count
    )
    return tested_count - initial_count
