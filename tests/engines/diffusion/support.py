"""Helpers for the tests of the SDE approximation."""

import numpy as np
from scipy import stats

from tests.support import run_simulation


def run_diffusion(model, start, at, **options):
    """Return the result of a simulation with `method = "diffusion"`."""
    return run_simulation(model, start, at, method="diffusion", **options)


def _collect_varying_columns(result):
    """Return [replica, column]: all numbers in `result` that differ between replicas."""
    assert (result.status == "ok").all()
    names = {"eps_g", "Q", "R", "Q_block", "R_block", "length", "R_J", "R_BJ", "v", "rate"}
    arrays = [result[name].values for name in sorted(names & set(result))]
    values = np.hstack([array.reshape(len(array), -1) for array in arrays])
    return values[:, values.std(axis=0) > 1e-12 * abs(values).mean(axis=0)]


def compute_two_sample_p_value(first, second):
    """Return the Bonferroni-corrected p-value that results `first` and `second` have one law.

    Each column is tested for equal means, variances and distributions.
    """
    a, b = _collect_varying_columns(first), _collect_varying_columns(second)
    p_values = [
        test(x, y).pvalue
        for x, y in zip(a.T, b.T, strict=True)
        for test in (stats.ttest_ind, stats.levene, stats.ks_2samp)
    ]
    return min(p_values) * len(p_values)
