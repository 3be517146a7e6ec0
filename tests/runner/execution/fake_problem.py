"""A problem without numerical work, for the tests of scheduling."""

import numpy as np

from fastar.problem import CostEstimate, ResultField
from fastar.runner.execution.tasks import create_point_task, split_point_tasks


class FakeProblem:
    """A problem that is its own job. It takes three slices, and calls `on_slice` in each."""

    def __init__(
        self,
        on_slice=id,
        replica_count=1,
        granularity=1,
        seconds=1.0,
        memory_bytes=8,
        max_threads=1,
    ):
        self.on_slice, self.slice_count = on_slice, 0
        self.replica_count, self.replica_granularity = replica_count, granularity
        self.cost = CostEstimate(seconds, memory_bytes, max_threads)

    def estimate_cost(self):
        return self.cost

    def get_fields(self):
        return {"status": ResultField(("replica",), str)}

    def create_job(self, replicas):
        return self

    @property
    def progress(self):
        return self.slice_count / 3

    def advance(self, seconds, threads):
        self.on_slice(threads)
        self.slice_count += 1

    def get_result(self):
        return {"status": np.full(self.replica_count, "ok")}

    def get_failure_message(self):
        return None


def create_tasks(problems, partition_count=1):
    """Return the tasks of `problems`, as the points of one group."""
    tasks = [create_point_task("group", index, problem) for index, problem in enumerate(problems)]
    return split_point_tasks(tasks, {"group": problems}, partition_count)
