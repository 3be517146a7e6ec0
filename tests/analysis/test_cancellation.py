"""A job checkpoints between parts, and discards the part that an interrupt cancels."""

import math
import threading
import time

import numpy as np
import pytest

from fastar.runner.execution.plan import RunPlan
from fastar.runner.spec import load_spec

MODEL = {"rule": "sgd", "activation": "linear", "noise": 0.5, "eta": 0.5}
TABLES = {
    "fixed_points": {},
    "flow_field": {"points": 3},
    "threshold": {"parameter": "eta", "between": [1, 3.1], "tolerance": 1e-2},
    "optimum": {"parameter": "eta", "between": [0, 2], "alpha": 20, "pieces": 3},
}


def prepare_problem(table, **options):
    (problem,) = RunPlan(load_spec({"model": MODEL, table: TABLES[table] | options})).problems[
        table
    ]
    problem.compile_kernels()
    return problem


@pytest.mark.parametrize("table", TABLES)
def test_interrupted_job_resumes_to_the_same_bits(table, monkeypatch):
    # A slice of 0 seconds then runs one part, however long the machine takes over the replay.
    monkeypatch.setattr("fastar.analysis.base._MAX_REPLAY_FRACTION", math.inf)
    problem = prepare_problem(table)
    uninterrupted, job = problem.create_job(range(1)), problem.create_job(range(1))
    uninterrupted.advance(math.inf, 1)
    job.advance(0, 1)
    assert 0 < job.progress < 1
    while job.progress < 1:
        saved, job = job.save_state(), problem.create_job(range(1))
        job.restore_state(saved)
        job.advance(0, 1)
        if job.progress < 1:
            threading.Timer(0.005, job.interrupt).start()
            job.advance(math.inf, 1)
    np.testing.assert_equal(job.get_result(), uninterrupted.get_result())


@pytest.mark.parametrize("table", TABLES)
def test_interrupt_ends_a_slow_part_within_two_seconds(table):
    options = {"pieces": 1} if table == "optimum" else {}
    job = prepare_problem(table, method="monte-carlo", samples=1e10, **options).create_job(range(1))
    threading.Timer(0.3, job.interrupt).start()
    start = time.perf_counter()
    job.advance(math.inf, 1)
    assert time.perf_counter() - start < 2.3
    assert job.progress == 0
