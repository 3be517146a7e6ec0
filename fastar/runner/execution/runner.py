"""Run a plan from start to end: into memory, or through a checkpoint into a result file."""

import shutil
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from fastar.compiler import pin_rules
from fastar.errors import FastarError, SpecError
from fastar.numerics.jit.interpreter import defer_signals_in_compiler
from fastar.problem import Arrays
from fastar.runner.execution.display import format_size
from fastar.runner.execution.existing_result import OVERWRITE_HINT, is_finished
from fastar.runner.execution.plan import SHRINK_HINT, RunPlan
from fastar.runner.execution.provenance import (
    build_fingerprint,
    build_root_attributes,
    describe_differences,
)
from fastar.runner.execution.resources import exceeds_memory, get_memory_limit
from fastar.runner.execution.supervisor import STOP_SIGNALS, RunStopped, Supervisor
from fastar.runner.execution.tasks import ProgressTracker, Task
from fastar.runner.execution.thread_pool import Scheduler
from fastar.runner.storage.checkpoint import Checkpoint, MemoryStore, RecordStore
from fastar.runner.storage.descriptors import TaskOutput
from fastar.runner.storage.files import append_suffix, lock_output, remove_partial_files
from fastar.runner.storage.layout import ResultContents
from fastar.runner.storage.records import ComputeEnvironment, get_current_environment
from fastar.runner.storage.writer import write_result

UNREADABLE_CHECKPOINT = "not a checkpoint of this version of fastar, or damaged at its start"


def run_in_memory(plan: RunPlan, scheduler: Scheduler, supervisor: Supervisor) -> ResultContents:
    """Run `plan` on `scheduler` without any file, and return the contents of its result."""
    if exceeds_memory(2 * plan.result_bytes):  # the tasks' results, and the assembled copy
        raise SpecError(
            f"the result takes {format_size(plan.result_bytes)}, too much for "
            f"{format_size(get_memory_limit())} of memory. {SHRINK_HINT}, or give `out` a file"
        )
    tasks, store = plan.split_tasks(scheduler.process_count), MemoryStore()
    run_tasks(plan, ProgressTracker(tasks, {}), store, scheduler, supervisor)
    return assemble_contents(
        plan, tasks, lambda task: store.pop(task.name).arrays, [get_current_environment()]
    )


def run_to_file(
    plan: RunPlan,
    output_path: Path,
    scheduler: Scheduler,
    supervisor: Supervisor,
    overwrite: bool = False,
) -> bool:
    """Run or resume `plan` on `scheduler`, and write its result to `output_path`.

    Return False, and do nothing, if the file already holds that result and `overwrite` is false.
    """

    def must_keep_output() -> bool:
        return not overwrite and is_finished(plan, output_path)

    if must_keep_output():  # also checked before locking, which needs a writable directory
        return False
    with lock_output(output_path):
        if must_keep_output():
            return False
        check_disk_space(plan, output_path)
        path, process_count = append_suffix(output_path, "checkpoint"), scheduler.process_count
        with open_checkpoint(plan, path, process_count, supervisor, overwrite) as opened:
            checkpoint, partition_count = opened
            tasks = plan.split_tasks(partition_count)
            run_tasks_into_checkpoint(checkpoint, plan, tasks, scheduler, supervisor)

            def read_result(task: Task) -> Arrays:
                supervisor.raise_if_signalled()
                return checkpoint.get_result(task.name)

            # On a file system without working locks, another run may have finished meanwhile.
            if not must_keep_output():
                contents = assemble_contents(plan, tasks, read_result, checkpoint.environments)
                write_result(output_path, contents)
        checkpoint.remove()
    return True


@contextmanager
def open_checkpoint(
    plan: RunPlan, path: Path, partition_count: int, supervisor: Supervisor, overwrite: bool
) -> Iterator[tuple[Checkpoint, int]]:
    """Yield the checkpoint of `plan` at `path`, and the partition count that defines its tasks.

    A new checkpoint uses `partition_count`, and an existing one keeps its own. `overwrite` discards
    a checkpoint of another run, but not one of this run, so that a requeued job loses nothing.
    """
    fingerprint = build_fingerprint(plan)
    hint = "Finish that run, or delete this file" if plan.extended_result_id else OVERWRITE_HINT
    with supervisor.raise_on_signal():
        checkpoint = Checkpoint(path)
    with checkpoint:
        header = checkpoint.header
        if header is None and checkpoint.is_damaged and not overwrite:
            raise FastarError(f"{path} is {UNREADABLE_CHECKPOINT}. {hint}")
        if header and (difference := describe_differences(header["run"], fingerprint)):
            if checkpoint.get_progress() and not overwrite:
                raise FastarError(f"{path} is a checkpoint of another run: {difference}. {hint}")
            header = None
        if header is None:
            checkpoint.reset(header := {"run": fingerprint, "parts": partition_count})
        header["result"] = {  # lets `fastar.load` read the checkpoint without the spec or the rule
            "attributes": build_root_attributes(plan, ()),
            "groups": [descriptor.to_json() for descriptor in plan.group_descriptors],
        }
        remove_partial_files(path)
        try:
            yield checkpoint, header["parts"]
        except SpecError:
            if not checkpoint.get_progress():  # a rule that does not compile must leave no file
                checkpoint.remove()
            raise


def run_tasks_into_checkpoint(
    checkpoint: Checkpoint,
    plan: RunPlan,
    tasks: list[Task],
    scheduler: Scheduler,
    supervisor: Supervisor,
) -> None:
    """Finish `tasks`, resuming from `checkpoint` or else from the result that `plan` extends."""
    tracker = ProgressTracker(tasks, saved_progress := checkpoint.get_progress())
    if tracker.unfinished_tasks:
        if checkpoint.is_damaged:
            supervisor.print_message(
                f"Part of {checkpoint.path} is damaged or truncated; computing it again"
            )
        with supervisor.raise_on_signal():
            checkpoint.take_ownership()
        if tracker.progress:
            supervisor.print_message(f"Resuming from a checkpoint at {tracker.progress:.0%}")
        unsaved_tasks = [task for task in tasks if task.name not in saved_progress]
        for task, record in plan.read_reusable_records(unsaved_tasks):
            supervisor.raise_if_signalled()
            checkpoint[task.name] = record
            tracker.update(task, record.progress)
        checkpoint.commit()
    run_tasks(plan, tracker, checkpoint, scheduler, supervisor)


def run_tasks(
    plan: RunPlan,
    tracker: ProgressTracker,
    store: RecordStore,
    scheduler: Scheduler,
    supervisor: Supervisor,
) -> None:
    """Compile and finish the tasks of `tracker`, and commit their records to `store`.

    Raise `RunStopped` if `supervisor` ends the run early. If a task raises an internal error,
    finish the other tasks and then raise that error.
    """
    with pin_rules(plan.spec.rules.values()):
        with supervisor.raise_on_signal(), defer_signals_in_compiler(*STOP_SIGNALS):
            for task in tracker.unfinished_tasks:
                plan.get_problem(task).compile_kernels()
        supervisor.show_progress(tracker.progress)
        scheduler.run_tasks(plan.get_problem, tracker, store, supervisor)
    supervisor.show_progress(tracker.progress)
    if any(task not in tracker.errors for task in tracker.unfinished_tasks):
        raise RunStopped
    if tracker.errors:
        raise next(iter(tracker.errors.values()))


def assemble_contents(
    plan: RunPlan,
    tasks: Sequence[Task],
    read_result: Callable[[Task], Arrays],
    environments: Collection[ComputeEnvironment],
) -> ResultContents:
    """Return the contents of the result of `plan`, which call `read_result` lazily on `tasks`."""

    def generate_outputs(group: str) -> Iterator[TaskOutput]:
        for task in tasks:
            if task.group == group:
                yield TaskOutput(task.point_index, task.replicas.start, read_result(task))

    groups = [
        (descriptor.layout, descriptor.generate_blocks(generate_outputs(descriptor.layout.name)))
        for descriptor in plan.group_descriptors
    ]
    return ResultContents(build_root_attributes(plan, environments), groups)


def check_disk_space(plan: RunPlan, output_path: Path) -> None:
    """Raise `FastarError` if the result of `plan` exceeds the free space at `output_path`."""
    if plan.result_bytes > (free_bytes := shutil.disk_usage(output_path.parent).free):
        raise FastarError(
            f"cannot write {output_path}: it takes {format_size(plan.result_bytes)}, and the disk "
            f"has only {format_size(free_bytes)} free"
        )
