"""The claims of Bergmann, Kühn and Stamatescu (2009) and of Hara and Miyoshi (2012).

Each test starts from the shipped spec of the figure that makes the claim.
"""

import runpy
import subprocess
import sys
import tomllib
from functools import cache

import numpy as np
import pytest
from numpy.testing import assert_allclose

import fastar
from fastar.cli.examples import EXAMPLES_DIRECTORY
from fastar.curves import exit_times, fit_power_law, local_slope, plateau_level
from tests.runner.execution.support import list_file_names, override_spec

STANDARD_ERRORS = 4


def read_example(name):
    return tomllib.loads((EXAMPLES_DIRECTORY / f"{name}.toml").read_text("utf-8"))


def run_example(name, **changes):
    return fastar.run(override_spec(read_example(name), **changes), threads=1)


@cache
def solve_example_flow(name):
    spec = override_spec(read_example(name), simulation=None) | {"alpha": {"end": 1e12}}
    return fastar.run(spec, threads=1)["theory"].to_dataset()


def assert_simulation_follows_theory(result, alpha, measure="eps_g"):
    replicas = result["simulation"][measure].sel(alpha=alpha)
    error = replicas.std("replica", ddof=1) / np.sqrt(replicas.sizes["replica"])
    difference = abs(replicas.mean("replica") - result["theory"].eps_g.sel(alpha=alpha))
    assert (difference < STANDARD_ERRORS * error).all()


def test_in_the_first_spec_the_simulation_lies_on_the_theory():
    assert_simulation_follows_theory(run_example("first"), [1, 10, 100, 1000])


def test_the_perceptron_approaches_its_published_exponent_or_is_trapped():
    trapped, learning = solve_example_flow("ar-fig1").eps_g
    law = fit_power_law(learning)
    assert law.exponent == pytest.approx(-1 / (2 * 5**2 * 0.1), abs=0.005)
    assert law.drifting is False
    assert trapped[-1] > 0.4 and abs(local_slope(trapped)[-1]) < 1e-9


@pytest.mark.parametrize(
    ("lam", "alpha", "slope"),
    [(0.1, 1e8, -0.21), (0.1, 1e12, -0.23), (0.08, 1e7, -0.28), (0.08, 1e12, -0.31)],
)
def test_the_committees_exponents_are_local_slopes(lam, alpha, slope):
    curve = solve_example_flow("ar-fig3").eps_g.sel(lam=lam)
    assert local_slope(curve).sel(alpha=alpha) == pytest.approx(slope, abs=0.005)
    assert fit_power_law(curve, (alpha / 100, alpha)).drifting


def test_the_simulated_committee_follows_the_theory_into_the_trap():
    simulation = {"N": 3000, "replicas": 16, "end": 100}
    result = run_example("ar-fig3", alpha={"end": 100}, simulation=simulation)
    assert_simulation_follows_theory(result, [10, 100])
    assert result["theory"].eps_g.sel(lam=0.03, alpha=100) > 0.4


def test_without_an_overlap_the_theory_never_specialises():
    flow = solve_example_flow("ar-fig2")
    symmetric = flow.sel(R0=0)
    assert_allclose(symmetric.rho[:, 0, 0], symmetric.rho[:, 0, 1], rtol=1e-12)
    times = exit_times(flow.eps_g, plateau_level(symmetric.eps_g)).values
    assert np.isinf(times[0]) and (np.diff(times) < 0).all()


def test_a_finite_student_specialises_without_an_overlap():
    result = run_example(
        "study-plateau-exact",
        model={"lam": 0.07},
        alpha={"end": 1e4},
        simulation={"replicas": 32},
        sweep={"simulation.N": [100]},
    )
    rho = result["simulation"].rho.isel(N=0, alpha=-1).values
    # +1 or -1 if each unit has become a different teacher, and 0 on the plateau.
    order = np.linalg.det(rho)
    assert np.median(abs(order)) > 0.8
    assert abs(np.sign(order).mean()) < STANDARD_ERRORS / np.sqrt(len(order))


def test_the_overlaps_first_rise_together_and_then_part():
    rho = solve_example_flow("ar-fig4").rho
    assert_allclose(rho[-1], np.eye(2), atol=0.01)
    assert rho[:, 0, 1].max() > 0.3
    assert_allclose(rho[:, 0], rho[:, 1, ::-1], rtol=1e-12)


def test_two_units_learn_one_by_a_power_law():
    flow = solve_example_flow("ar-fig6-left")
    assert flow.eps_g[-1] < 1e-3 and (flow.rho[-1] > 0.999).all()
    assert fit_power_law(flow.eps_g).exponent < -0.2


def test_one_unit_becomes_the_best_approximation_of_two_from_any_start():
    assert_allclose(
        solve_example_flow("ar-fig6-right").eps_g[:, -1], 1 / 2 - 1 / np.sqrt(8), atol=1e-6
    )


def test_the_perceptron_rule_gains_from_more_teachers_only_for_a_while():
    flow = solve_example_flow("ensemble-fig3")
    assert_allclose(flow.R_J[:, -1], 0.7, atol=1e-4)
    assert (flow.eps_g.min("alpha").diff("teachers") < 0).all()


def test_any_margin_gains_from_more_teachers_and_a_wider_one_gains_more():
    margins = {"model.kappa": [0, 0.001, 0.1, 1, 10, np.inf]}
    result = run_example("ensemble-fig5", alpha={"step": 1e7, "end": 1e8}, sweep=margins)
    final = result["theory"].to_dataset().isel(alpha=-1)
    assert (final.eps_g[1:].diff("teachers") < 0).all()
    assert (final.eps_g[:, 1:].diff("kappa") < 0).all()
    mean_cosine = 0.49 + 0.51 / final.teachers
    assert_allclose(final.R_J.sel(kappa=np.inf), 0.7 / np.sqrt(mean_cosine), atol=1e-6)


def test_the_simulated_ensemble_follows_the_theory():
    result = run_example("ensemble-fig4", alpha={"step": 20, "end": 60}, simulation={"N": 500})
    assert_simulation_follows_theory(result, [20, 60], "eps_test")


def test_every_figure_is_drawn_from_its_spec():
    def run_shortened(name):
        used.add(name)
        spec = read_example(name)
        if "simulation" in spec:
            spec = override_spec(spec, simulation={"end": 2, "replicas": 2})
        if "threshold" in spec:
            spec = override_spec(spec, threshold={"tolerance": 0.1}, sweep={"model.L": [3, 5]})
        if "optimum" in spec:
            brief = {"between": [0.07, 0.1], "alpha": 10, "pieces": 2}
            spec = override_spec(spec, optimum=brief, sweep=None)
            spec["model"] |= {"teachers": 3} if spec["model"]["rule"] == "ensemble" else {}
        return fastar.run(spec, threads=1)

    used = set()
    script = runpy.run_path(str(EXAMPLES_DIRECTORY / "figures.py"))
    for name, make in (script["PAPERS"] | script["STUDIES"]).items():
        assert all(ax.has_data() for ax in make(run_shortened, name).axes), name
    assert used == {
        path.stem
        for kind in ("*-fig*", "study-*")
        for path in EXAMPLES_DIRECTORY.glob(f"{kind}.toml")
    }


def test_the_figure_command_writes_a_result_and_its_image(tmp_path):
    command = [
        sys.executable,
        EXAMPLES_DIRECTORY / "figures.py",
        "ar-fig4",
        "--format",
        "pdf",
        "--threads",
        "1",
    ]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert list_file_names(tmp_path / "figures") == ["ar-fig4.h5", "ar-fig4.pdf"]
