"""Cancelling a flow, its rates and the diffusion within a step."""

import threading
import time

import numpy as np
import pytest

from fastar.engines.flow.rates import RateEvaluator
from fastar.model.state import State
from fastar.numerics.cancellation import CancellationFlag, Cancelled
from fastar.problem import Interruptible
from fastar.runner.spec import build_problem, load_spec
from tests.support import AR, SGD

SAMPLED = {"method": "monte-carlo", "samples": 1e4}
IDENTICAL_STUDENTS = {"Q0": [[1, 1], [1, 1]], "R0": [[0.1, 0], [0.1, 0]]}


def prepare_problem(table, model, options, start=None):
    spec = {"model": model, "start": start or {"R0": 0.1}, "alpha": {"at": [0.3, 1, 3, 10]}}
    problem = build_problem(load_spec(spec | {table: options}), table, 0)
    problem.compile_kernels()
    return problem


def measure_cpu_seconds_until_cancelled(function, cancel):
    """Return the CPU time of `function`, if another thread calls `cancel` after 0.1 s."""
    threading.Timer(0.1, cancel).start()
    start_time = time.thread_time()
    function()
    return time.thread_time() - start_time


@pytest.mark.parametrize(
    ("model", "options", "start"),
    [
        (AR, {"method": "exact"}, None),
        (AR, SAMPLED, None),
        (SGD, {"method": "exact"}, IDENTICAL_STUDENTS),
    ],
    ids=["exact", "sampled", "invariants"],
)
def test_interrupted_job_resumes_to_the_same_bits(model, options, start):
    problem = prepare_problem("theory", model, options, start)
    reference, job = problem.create_job(range(1)), problem.create_job(range(1))
    while reference.progress < 1:
        reference.advance(1.0, 1)
    assert isinstance(job, Interruptible)
    rng, interruption_count = np.random.default_rng(0), 0
    while job.progress < 1:
        job.advance(0.0, 1)
        timer = threading.Timer(rng.uniform(0, 2e-3), job.interrupt)
        timer.start()
        job.advance(0.01 if options is SAMPLED else 0.0, 1)
        timer.join()
        job.advance(0.0, 1)
        saved, job = job.save_state(), problem.create_job(range(1))
        job.restore_state(saved)
        interruption_count += 1
    assert interruption_count >= 2 and reference.get_result()["status"] == "ok"
    for name, expected in reference.get_result().items():
        np.testing.assert_array_equal(job.get_result()[name], expected, err_msg=name)


@pytest.mark.parametrize(
    ("table", "model", "options"),
    [
        ("theory", AR, {"method": "monte-carlo", "samples": 1e10}),
        ("simulation", AR | {"L": 10_000, "K": 5, "M": 5}, {"method": "diffusion", "N": 10**6}),
    ],
    ids=["flow", "diffusion"],
)
def test_interrupt_discards_a_slow_step(table, model, options):
    job = prepare_problem(table, model, options).create_job(range(1))
    before = {name: array.copy() for name, array in job.save_state().items()}
    assert measure_cpu_seconds_until_cancelled(lambda: job.advance(60, 1), job.interrupt) < 1
    for name, expected in before.items():
        np.testing.assert_array_equal(job.save_state()[name], expected, err_msg=name)


def test_batch_rates_raise_once_cancelled():
    problem = prepare_problem("theory", AR, {"method": "monte-carlo", "samples": 1e10})
    cancellation = CancellationFlag.create()
    rates = RateEvaluator(problem.averaging, cancellation=cancellation)
    states = State(*(np.stack([part] * 100) for part in problem.start.state))
    alpha, epochs = np.zeros(100), np.arange(100)
    rates.evaluate_states(states.select(slice(0)), alpha[:0], epochs[:0])  # compiles the kernel

    def evaluate():
        with pytest.raises(Cancelled):
            rates.evaluate_states(states, alpha, epochs)

    assert measure_cpu_seconds_until_cancelled(evaluate, cancellation.set) < 1
