"""The lines that `fastar info` prints."""

import numpy as np
import pytest

import fastar
from fastar.curves import summary
from tests.runner.execution.support import SMALL_SPEC, invoke_cli, override_spec


def test_info_reports_plateau_exits_and_no_exponent(tmp_path):
    spec = override_spec(
        SMALL_SPEC, model={"lam": 0.07}, start={"R0": 0}, simulation={"N": 100, "replicas": 16}
    )
    result = fastar.run(spec | {"alpha": {"end": 3000}}, tmp_path / "plateau.h5", threads=1)
    output = invoke_cli(tmp_path, "info", "plateau.h5").output
    theory, final = result["theory"].eps_g.values, result["simulation"].eps_g.values[:, -1]
    exit_count = np.sum(final < 0.9 * theory[-1])
    assert 8 < exit_count < 16
    assert f"eps_g = {theory[-1]:.6g} at α = 3000\n" in output
    assert f"eps_g = {final.mean():.4g} ± {final.std(ddof=1):.2g} at α = 3000" in output
    assert "the curve flattens from α = 31.6 to 3e+03" in output and "exponent" not in output
    assert (
        f"left in {exit_count} of 16 runs, never in {16 - exit_count}; median time α = " in output
    )


def test_summary_reports_the_published_local_slope():
    spec = override_spec(SMALL_SPEC, simulation=None) | {"alpha": {"end": 1e8}}
    _, final, law = summary(fastar.run(spec, threads=1))
    assert float(final.partition("local slope ")[2]) == pytest.approx(-0.21, abs=0.005)
    assert law.startswith("  power law: exponent -0.19") and "still drifting" in law


def test_summary_reports_an_exponential_decay_rate():
    model = {"rule": "sgd", "K": 2, "M": 2, "eta": 0.05, "activation": "linear"}
    lines = summary(fastar.run({"model": model, "alpha": {"end": 60}, "theory": {}}, threads=1))
    # Two linear units learn as one with twice the rate: η(2 − η) for η = 0.1.
    assert lines[-1] == "  power law: none; the curve decays as exp(-0.19 α) at α = 60"
    assert "slope" not in lines[-2]


def test_unresolved_flow_reports_its_message_and_an_upper_bound():
    result = fastar.run(override_spec(SMALL_SPEC, simulation=None), threads=1)
    theory = result["theory"]
    theory.eps_g[1:], theory.eps_g_err[1] = [0, np.nan], 1e-30
    theory.status[...], theory.message[...] = "unresolved", "rounding hides the angle"
    assert summary(result)[1:] == [
        "  unresolved",
        "  rounding hides the angle",
        "  eps_g < 1e-30 at α = 1",
    ]


def test_the_mean_ends_with_the_first_replica_that_diverges():
    result = fastar.run(SMALL_SPEC, threads=1)
    simulation = result["simulation"]
    simulation.eps_g[0, -1], simulation.status[0] = np.nan, "diverged"
    line = summary(result)[-1]
    assert line.startswith(f"  eps_g = {simulation.eps_g.values[:, 1].mean():.4g} ± ")
    assert line.endswith("at α = 1, the last that every replica reached")


def test_long_sweep_is_subsampled_with_a_point_count():
    sweep = {"model.lam": {"from": 0.01, "to": 0.1, "count": 40}}
    lines = summary(fastar.run(override_spec(SMALL_SPEC, simulation=None, sweep=sweep), threads=1))
    headings = [line for line in lines if line.startswith("theory, ")]
    assert (headings[0], headings[-1]) == ("theory, lam = 0.01", "theory, lam = 0.1")
    assert lines[-1] == f"theory: these are {len(headings)} of 40 points"


def test_failed_point_reports_only_its_status():
    result = fastar.run(SMALL_SPEC, threads=1)
    result["simulation"].eps_g[:] = np.nan
    result["simulation"].status[:] = "failed"
    assert summary(result)[-3:] == ["simulation", "  3 of 3 failed", "  no values"]


def test_fixed_points_and_thresholds_are_listed():
    threshold = {"parameter": "lam", "between": [0.05, 0.1], "tolerance": 0.01}
    spec = override_spec(SMALL_SPEC, theory=None, simulation=None, alpha=None, model={"lam": 0.03})
    spec |= {"fixed_points": {"subspace": "diagonal"}, "threshold": threshold}
    result = fastar.run(spec | {"sweep": {"model.L": [3, 10]}}, threads=1)
    outcomes = {"below": ("L", ["trapped", ""]), "above": ("L", ["escapes", ""])}
    result["threshold"] = result["threshold"].to_dataset().assign(outcomes)
    lines = summary(result)
    assert lines[:3] == [
        "fixed_points, L = 3",
        "  eps_g = 0.422427, stable within the diagonal projection",
        "  eps_g = 0.114887, unstable in 1 direction within the diagonal projection",
    ]
    assert lines[-4].startswith("  0.063") and ", between 0.06" in lines[-4]
    assert lines[-3] == "  below: trapped; above: escapes"
    assert lines[-2:] == ["threshold, L = 10", "  none in range"]
