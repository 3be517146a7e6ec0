"""Helpers for comparing the simulation engines and for resuming their jobs."""

import numpy as np
from scipy import stats

from tests.engines.simulation.overlap_reading_rule import OVERLAP_READING_MODEL
from tests.support import AR, ENSEMBLE, SGD, run_simulation

METHODS = ["weights", "overlaps"]
P_VALUE_THRESHOLD = 1e-3
# (model, N), with N so small that any approximation in 1/N would be detected.
SMALL_N_CASES = {
    "ar": (AR | {"lam": 10.0}, 8),
    "ar at the smallest N": (AR | {"lam": 2.0}, 7),
    "ar, K > M": (AR | {"K": 3, "M": 2, "L": 4, "lam": 0.5, "T": [[1, 0.5], [0.5, 2]]}, 12),
    "ar, K < M": (AR | {"K": 1, "M": 2, "signal": "average"}, 30),
    "ensemble": (ENSEMBLE | {"eta": 1.0, "q": 0.6}, 10),
    "ensemble, normalized": (ENSEMBLE | {"eta": 3.0, "margin": "normalized"}, 8),
    "sgd": (SGD | {"eta": 1.5, "noise": 0.3, "weight_decay": 0.2}, 9),
    "a bag with decay that reads Q and R": (OVERLAP_READING_MODEL, 9),
}


def compute_corrected_p_value(results, names):
    """Return the Bonferroni-corrected p-value that two `results` have the same distribution.

    Each entry of the datasets in `names` that they have gets a Kolmogorov–Smirnov test.
    """
    names = [name for name in names if name in results[0]]
    # Roundoff would split the atoms of a distribution, such as that of no update at all.
    samples = [
        np.hstack([result[name].values.reshape(len(result[name]), -1) for name in names]).round(10)
        for result in results
    ]
    p_values = stats.ks_2samp(*samples, method="asymp").pvalue
    return p_values.min() * len(p_values)


def compare_small_N_case(name):
    """Return `compute_corrected_p_value` of both engines for `SMALL_N_CASES[name]`."""
    model, N = SMALL_N_CASES[name]
    results = [
        run_simulation(
            model, {"R0": 0.2}, [0.4, 1, 4], method=method, seed=seed, N=N, replicas=20_000
        )
        for seed, method in enumerate(METHODS)
    ]
    return compute_corrected_p_value(results, ("eps_g", "Q", "R", "length", "R_J", "R_BJ"))


def save_and_restore(problem, job):
    """Return a new job of `problem`, restored from a copy of the state of `job`."""
    restored = problem.create_job(range(problem.replica_count))
    restored.restore_state({name: array.copy() for name, array in job.save_state().items()})
    return restored
