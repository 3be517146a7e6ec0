"""Run a plan as a job array. Each job writes a shard: a checkpoint of its part of the tasks."""

import glob
import re
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from fastar.errors import FastarError
from fastar.problem import Arrays
from fastar.runner.execution.existing_result import is_finished
from fastar.runner.execution.plan import RunPlan
from fastar.runner.execution.provenance import build_fingerprint, describe_differences
from fastar.runner.execution.runner import (
    UNREADABLE_CHECKPOINT,
    assemble_contents,
    check_disk_space,
    open_checkpoint,
    run_tasks_into_checkpoint,
)
from fastar.runner.execution.supervisor import Supervisor
from fastar.runner.execution.tasks import ProgressTracker, Task, partition_tasks
from fastar.runner.execution.thread_pool import Scheduler
from fastar.runner.storage.checkpoint import Checkpoint
from fastar.runner.storage.files import append_suffix, lock_output
from fastar.runner.storage.writer import write_result

MAX_SHARDS = 100_000


class Shard(NamedTuple):
    """Shard `number`, counted from 0, of `total` shards."""

    number: int
    total: int

    @classmethod
    def parse(cls, text: str) -> Shard:
        """Return the shard that `text` names as "I/N", or raise `FastarError`."""
        match = re.fullmatch(r"(\d{1,9})/(\d{1,9})", text.strip())
        if not match or not int(match[1]) < int(match[2]) <= MAX_SHARDS:
            raise FastarError(
                f"--shard {text}: must be I/N, with I from 0 to N - 1 and N up to {MAX_SHARDS:,}"
            )
        return cls(int(match[1]), int(match[2]))

    def get_path(self, output_path: Path) -> Path:
        """Return the path of this shard of the result `output_path`."""
        return append_suffix(output_path, f"shard-{self.number}-of-{self.total}")


def run_shard(
    plan: RunPlan,
    output_path: Path,
    shard: Shard,
    scheduler: Scheduler,
    supervisor: Supervisor,
    overwrite: bool,
) -> bool:
    """Run or resume `shard` of `plan`. The other parameters are as in `run_to_file`.

    Return False, and do nothing, if the shard or the whole result is already finished.
    """
    if not overwrite and is_finished(plan, output_path):
        return False
    tasks = partition_tasks(plan.split_tasks(shard.total), shard.total)[shard.number]
    path = shard.get_path(output_path)
    with (
        lock_output(path),
        open_checkpoint(plan, path, shard.total, supervisor, overwrite) as (checkpoint, _),
    ):
        if not tasks:
            supervisor.print_message(
                f"There are too few tasks for {shard.total} shards: this one has none"
            )
        elif not ProgressTracker(tasks, checkpoint.get_progress()).unfinished_tasks:
            return False
        run_tasks_into_checkpoint(checkpoint, plan, tasks, scheduler, supervisor)
    return True


def merge_shards(plan: RunPlan, output_path: Path, overwrite: bool) -> bool:
    """Merge the shards of `plan` into `output_path`, and remove them.

    Return False, and do nothing, if the file already holds that result and `overwrite` is false.
    """
    if not overwrite and is_finished(plan, output_path):
        return False
    with lock_output(output_path):
        shard_count = _find_shard_count(output_path)
        tasks = plan.split_tasks(shard_count)
        partitions = {
            Checkpoint(Shard(number, shard_count).get_path(output_path)): partition
            for number, partition in enumerate(partition_tasks(tasks, shard_count))
        }
        _check_shards(plan, output_path, partitions)
        check_disk_space(plan, output_path)
        shard_by_task = {task: shard for shard in partitions for task in partitions[shard]}
        environments = {
            environment
            for shard, partition in partitions.items()
            if partition
            for environment in shard.environments
        }

        def read_result(task: Task) -> Arrays:
            with shard_by_task[task] as shard:  # closes it, to stay below the limit on open files
                return shard.get_result(task.name)

        write_result(output_path, assemble_contents(plan, tasks, read_result, environments))
        for shard in partitions:
            shard.remove()
    return True


def _find_shard_count(output_path: Path) -> int:
    """Return the N in the names of the shards of `output_path`. Raise unless it is unique."""
    paths = output_path.parent.glob(f"{glob.escape(output_path.name)}.shard-*")
    matches = (re.search(r"\.shard-\d+-of-(\d+)$", path.name) for path in paths)
    totals = {int(match[1]) for match in matches if match}
    if not totals:
        raise FastarError(
            f"there are no shards of {output_path}: `fastar run --shard I/N` makes them"
        )
    if len(totals) > 1:
        sizes = " and of ".join(map(str, sorted(totals)))
        raise FastarError(
            f"{output_path} has shards from arrays of {sizes} jobs. "
            f"Delete the files {output_path.name}.shard-*-of-N of all but one N"
        )
    return totals.pop()


def _check_shards(
    plan: RunPlan, output_path: Path, partitions: dict[Checkpoint, list[Task]]
) -> None:
    """Raise a `FastarError` that lists the shards in `partitions` that cannot be merged, if any."""
    fingerprint = build_fingerprint(plan)
    numbers_by_error: dict[str, list[int]] = {}
    for number, (shard, tasks) in enumerate(partitions.items()):
        if tasks and (error := _find_shard_error(shard, tasks, fingerprint)):
            numbers_by_error.setdefault(error, []).append(number)
    if numbers_by_error:
        heading = (
            f"cannot merge the {len(partitions)} shards of {output_path}; nothing was written:"
        )
        lines = [
            f"  shard {_format_ranges(numbers)}: {error}"
            for error, numbers in numbers_by_error.items()
        ]
        raise FastarError("\n".join([heading, *lines]))


def _find_shard_error(
    shard: Checkpoint, tasks: list[Task], fingerprint: dict[str, object]
) -> str | None:
    """Return why `shard` lacks the finished `tasks` of the run with `fingerprint`, or None."""
    if shard.header is None:
        if shard.is_damaged:
            return f"{UNREADABLE_CHECKPOINT}; run it with --overwrite"
        return "missing"
    if difference := describe_differences(shard.header["run"], fingerprint):
        return f"from another run: {difference}"
    if not ProgressTracker(tasks, shard.get_progress()).unfinished_tasks:
        return None
    return "damaged or truncated; run it again to repair it" if shard.is_damaged else "unfinished"


def _format_ranges(numbers: list[int]) -> str:
    """Return the ascending `numbers` in the format of `sbatch --array`, such as "0,3-5"."""
    # Consecutive numbers have the same offset from their index.
    groups = groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
    ranges = [[number for _, number in pairs] for _, pairs in groups]
    return ",".join(f"{each[0]}-{each[-1]}" if len(each) > 1 else str(each[0]) for each in ranges)
