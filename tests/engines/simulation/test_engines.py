"""Compare overlap space and weight space with each other and with the flow."""

import os
import subprocess
import sys

import numpy as np
import pytest

import fastar
from tests.engines.simulation.support import (
    METHODS,
    P_VALUE_THRESHOLD,
    SMALL_N_CASES,
    compare_small_N_case,
)
from tests.support import (
    AR,
    ENSEMBLE,
    ROOT,
    SGD,
    assert_same_bits,
    compute_mean_and_error,
    run_simulation,
    run_theory,
)


@pytest.mark.parametrize("name", SMALL_N_CASES)
def test_engines_have_same_distribution_at_small_N(name):
    assert compare_small_N_case(name) > P_VALUE_THRESHOLD


CONSTANT_CHI_SCRIPT = """
import math
from fastar.numerics.jit.compilation import inline
from fastar.engines.simulation.overlap_space import patterns
from tests.engines.simulation.support import compare_small_N_case

patterns.transform_to_chi = inline(
    lambda constants, z, u, stream: 0 * z + math.sqrt(2 * constants[0] + 2 / 3)
)
print(compare_small_N_case("ar"), compare_small_N_case("ensemble, normalized"))
"""


def test_distributions_differ_if_chi_squared_is_replaced_by_its_mean(tmp_path):
    environment = os.environ | {"FASTAR_CACHE_DIR": str(tmp_path)}
    output = subprocess.check_output(
        [sys.executable, "-c", CONSTANT_CHI_SCRIPT], cwd=ROOT, env=environment
    )
    assert max(map(float, output.split())) < P_VALUE_THRESHOLD


@pytest.mark.parametrize("inputs", ["gaussian", "binary"])
@pytest.mark.parametrize("model", [AR | {"lam": 0.03}, ENSEMBLE | {"eta": 1.0}])
def test_deviation_from_flow_decreases_with_N(model, inputs):
    flow, deviations = run_theory(model, {"R0": 0.1}, [12]).eps_g.values, []
    for N, replicas in ((8, 100_000), (32, 20_000), (1000, 100)):
        result = run_simulation(
            model, {"R0": 0.1}, [12], N=N, replicas=replicas, method="weights", inputs=inputs
        )
        mean, error = compute_mean_and_error(result.eps_g)
        deviations.append((abs(mean - flow), error))
    assert deviations[0][0] > deviations[1][0] + 4 * np.hypot(deviations[0][1], deviations[1][1])
    assert deviations[2][0] < 4 * deviations[2][1]


def test_mean_converges_and_standard_deviation_scales_as_inverse_sqrt_N():
    sizes, replicas, standard_deviations = 10 ** np.arange(2, 7), 48, []
    flow, perturbed_flow = (run_theory(AR | {"lam": lam}, {"R0": 0.1}, [3]) for lam in (0.1, 0.102))
    for N in sizes.tolist():
        result = run_simulation(
            AR, {"R0": 0.1}, [3], N=N, replicas=replicas, method="overlaps", seed=N
        )
        for name in ("eps_g", "Q", "R"):
            mean, error = compute_mean_and_error(result[name])
            assert np.all(abs(mean - flow[name]) < 4.5 * error)
        standard_deviations.append(result.eps_g.std().item())
    mean, error = compute_mean_and_error(result.Q)
    assert np.any(abs(mean - perturbed_flow.Q) > 4.5 * error)
    slope_error = 1 / np.sqrt(2 * replicas * np.var(np.log(sizes)) * len(sizes))
    assert np.polyfit(np.log(sizes), np.log(standard_deviations), 1)[0] == pytest.approx(
        -0.5, abs=4 * slope_error
    )


def test_overlap_space_is_accurate_at_large_Q_and_small_angle():
    """Each pattern changes Q in its 13th digit, and the angle in its 10th."""
    model, angle = {"rule": "ar", "L": 3, "lam": 0.1}, np.pi * 1e-4
    start = {"Q0": 1e16, "R0": 1e8 * np.cos(angle)}
    flow = run_theory(model, start, [0, 1e4], rtol=1e-12)
    result = run_simulation(model, start, [0, 1e4], N=100, replicas=64, method="overlaps")
    assert result.eps_g[0, 0] == pytest.approx(1e-4, rel=1e-8)
    for name in ("eps_g", "Q"):
        mean, error = compute_mean_and_error(result[name].diff("alpha"))
        assert abs(mean - flow[name].diff("alpha")) < 4 * error
    assert error < 1e-3 * mean
    diffusion = 0.1 * np.sqrt(1e4 / 100) / 1e8 / np.pi  # λ √(α/N) across a length of √Q
    assert result.eps_g[:, 1].std() == pytest.approx(diffusion, rel=4 / np.sqrt(2 * 64))


def test_large_ensemble_matches_flow():
    model = ENSEMBLE | {"teachers": 200}
    result = run_simulation(model, {}, [10], N=5000, replicas=16, method="overlaps")
    for name in ("length", "R_J", "R_BJ"):
        mean, error = compute_mean_and_error(result[name])
        assert abs(mean - run_theory(model, {}, [10])[name]) < 4.5 * error


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("model", [AR, ENSEMBLE, SGD | {"noise": 0.1}])
def test_replica_is_independent_of_replica_count_threads_and_alpha_grid(model, method):
    options = {"N": 9, "method": method, "test_patterns": 5}
    many = run_simulation(model, {"random": True}, [1, 7, 50], replicas=21, threads=2, **options)
    few = run_simulation(model, {"random": True}, [50], replicas=3, threads=1, **options)
    assert_same_bits(few, many.isel(replica=slice(3), alpha=[2]))
    assert len(np.unique(many.eps_g[:, -1])) == 21


@pytest.mark.parametrize("method", METHODS)
def test_records_are_rounded_to_nearest_bag_boundary(method):
    result = run_simulation(AR, {}, [0, 0.01, 0.02, 1], N=100, method=method)
    assert result.patterns.values.tolist() == [0, 0, 3, 99]
    assert result.eps_g[0, 0] == result.eps_g[0, 1] != result.eps_g[0, 2]


@pytest.mark.parametrize(
    ("model", "options", "expected"),
    [
        (AR, {"N": 300}, "overlaps"),
        (AR, {"N": 300, "replicas": 1000}, "overlaps"),
        (AR, {"N": 6}, "weights"),
        (AR, {"N": 20}, "weights"),
        (AR, {"N": 300, "inputs": "binary"}, "weights"),
        (AR, {"N": 300, "save_weights": True}, "weights"),
        (AR | {"L": 100}, {"N": 110}, "weights"),
        (ENSEMBLE | {"construction": "sign-flip"}, {"N": 300}, "weights"),
        (ENSEMBLE | {"teachers": 200}, {"N": 210}, "weights"),
    ],
)
def test_auto_method_selects_engine(model, options, expected):
    assert run_simulation(model, {}, [0], **options)["method"] == expected


@pytest.mark.parametrize(
    ("model", "options", "cause"),
    [
        (AR, {"N": 6}, "N < 7"),
        (AR, {"N": 300, "inputs": "binary"}, "±1 inputs"),
        (AR, {"N": 300, "save_weights": True}, "save_weights"),
        (ENSEMBLE | {"construction": "sign-flip"}, {"N": 300}, "sign-flip"),
    ],
)
def test_overlap_space_rejects_unsupported_experiment(model, options, cause):
    with pytest.raises(fastar.SpecError, match=f"simulation.method: .*{cause}"):
        run_simulation(model, {}, [0], method="overlaps", **options)
