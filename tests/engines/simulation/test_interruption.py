"""Every phase of a simulation can be interrupted, and resumes to the same bits."""

import dataclasses
import threading

import numpy as np
import pytest

from fastar.rules.sgd import sgd
from fastar.runner.spec import build_problem, load_spec
from tests.engines.simulation.support import save_and_restore
from tests.support import AR, ENSEMBLE, SGD

SAMPLED_ERROR_MODEL = {"rule": dataclasses.replace(sgd, eps_g=None, exact=None), "eta": 0.5}


def prepare_problem(model, at, **options):
    spec = {"model": model, "start": {"R0": 0.1}, "alpha": {"at": at}, "simulation": options}
    problem = build_problem(load_spec(spec), "simulation", 0)
    problem.compile_kernels()
    return problem


# Each case would be one long slice if a job could stop only between bags.
LONG_PHASES = {
    "Gaussian tests": (AR, [0], {"N": 300, "test_patterns": 20_001}),
    "±1 tests": (AR, [0], {"N": 300, "test_patterns": 2001, "inputs": "binary"}),
    "±1 tests within a batch": (
        ENSEMBLE,
        [0.1, 0.3, 0.3001, 9],
        {"N": 20, "test_patterns": 2001, "inputs": "binary"},
    ),
    "many outputs": (SGD, np.linspace(0, 1e-4, 500).tolist(), {"N": 300}),
    "sampled errors": (SAMPLED_ERROR_MODEL, np.linspace(0, 1e-4, 50).tolist(), {"N": 300}),
    "many teachers": (ENSEMBLE | {"teachers": 300}, [0], {"N": 310, "save_weights": True}),
    "flipped signs": (
        ENSEMBLE | {"teachers": 300, "construction": "sign-flip"},
        [0],
        {"N": 2000, "save_weights": True},
    ),
}


@pytest.mark.parametrize("name", LONG_PHASES)
def test_long_phase_runs_in_resumable_slices(name):
    model, at, options = LONG_PHASES[name]
    problem = prepare_problem(model, at, replicas=2, **options)
    job, progress_values = problem.create_job(range(2)), [0.0]
    for _ in range(80):
        job.advance(0.0, 2)
        job = save_and_restore(problem, job)
        progress_values.append(job.progress)
    assert np.all(np.diff(progress_values[1:]) > 0) and progress_values[-1] < 1
    results = []
    for compared_job in (job, problem.create_job(range(2))):
        while compared_job.progress < 1:
            compared_job.advance(1.0, 2)
        results.append(compared_job.get_result())
    np.testing.assert_equal(*results)


@pytest.mark.parametrize(
    "options", [{"method": "overlaps"}, {"method": "weights"}, {"inputs": "binary"}]
)
@pytest.mark.parametrize("L", [3, 500])
def test_interrupted_slice_returns_early_and_resumes_to_same_bits(options, L):
    problem = prepare_problem(
        AR | {"L": L}, [0, *np.geomspace(1, 1e6, 40).tolist()], N=600, **options
    )
    job = problem.create_job(range(1))

    def interrupt_after_first_record():
        while not job.save_state()["record_count"].any():
            pass
        job.interrupt()

    interrupter = threading.Thread(target=interrupt_after_first_record)
    interrupter.start()
    job.advance(1e6, 1)
    interrupter.join()
    record_count = job.save_state()["record_count"][0] + 2
    assert record_count < len(problem.alpha)
    states = []
    for compared_job in (save_and_restore(problem, job), problem.create_job(range(1))):
        while compared_job.save_state()["record_count"][0] < record_count:
            compared_job.advance(0.01, 1)
        states.append(compared_job.save_state()["states.along"][:, :record_count])
    np.testing.assert_array_equal(*states)


def test_checkpoint_omits_unbuilt_vectors_and_unwritten_records():
    at = np.linspace(1, 2, 10_000).tolist()
    problem = prepare_problem(ENSEMBLE | {"teachers": 500}, at, N=1000, method="weights")
    job = problem.create_job(range(1))
    job.advance(0.0, 1)
    saved = job.save_state()
    assert [saved[name].shape[1] for name in ("frames", "vectors", "states.along")] == [1, 0, 0]
