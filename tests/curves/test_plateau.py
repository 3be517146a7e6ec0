"""Plateau levels and exit times."""

import re

import numpy as np
import pytest
import xarray as xr

import fastar
from fastar import FastarError, plots
from fastar.curves import exit_times, median_exit, plateau_level, replicas, summary
from tests.plots.support import get_line_data

NAN, INF = np.nan, np.inf
ALPHA = np.geomspace(0.01, 1e8, 201)


def make_curves(*rows):
    return xr.DataArray(np.array(rows, float), {"alpha": [0, 10, 20, 30]}, ("replica", "alpha"))


def test_plateau_level_returns_the_first_plateau():
    steps = 0.3 / (1 + ALPHA**2) + 0.19 / (1 + (ALPHA / 1e4) ** 2) + 0.01
    assert plateau_level(xr.DataArray(steps, {"alpha": ALPHA})) == pytest.approx(0.2, rel=1e-3)


@pytest.mark.parametrize("values", [(1 + ALPHA) ** -0.2, np.ones_like(ALPHA), NAN * ALPHA])
def test_plateau_level_ignores_flatness_near_zero_alpha(values):
    assert plateau_level(xr.DataArray(values, {"alpha": ALPHA})) is None


@pytest.mark.parametrize(
    ("row", "time"),
    [
        ([2, 1, 0.6, 0.1], 12.5),
        ([2, 0.8, 1, 0.8], 25),  # a dip is not yet an exit
        ([2, 1, NAN, 0.8], 20),  # another point of the sweep recorded there
        ([2, 1, 1, 1], INF),
        ([2, 0.5, 0.5, 1], INF),
        ([2, 1, NAN, NAN], INF),
        ([0.5, 0.4, 0.3, 0.2], 0),
        ([NAN] * 4, NAN),
    ],
)
def test_exit_time_is_the_last_threshold_crossing(row, time):
    np.testing.assert_allclose(exit_times(make_curves(row), level=1), [time])


def test_exit_times_preserve_axis_order_across_batches(monkeypatch):
    monkeypatch.setattr(replicas, "BATCH_VALUES", 1)
    early, late, never = [1, 0, 0, 0], [1, 1, 1, 0], [1, 1, 1, 1]
    swept = xr.concat([make_curves(early, late, never), make_curves(never, early, early)], "N")
    np.testing.assert_allclose(exit_times(swept, 1, drop=0.5), [[5, 25, INF], [INF, 5, 5]])
    assert exit_times(swept[0, 1], 1, drop=0.5).item() == 25


@pytest.mark.parametrize(
    ("times", "median"), [([1, 3, INF], 3), ([1, INF, INF], INF), ([1, NAN, NAN], 1), ([NAN], NAN)]
)
def test_median_exit_includes_infinite_times(times, median):
    np.testing.assert_equal(median_exit(xr.DataArray(times)), median)


@pytest.mark.parametrize(("level", "drop"), [(None, 0.1), (0, 0.1), (NAN, 0.1), (1, 1)])
def test_invalid_level_or_drop_raises(level, drop):
    with pytest.raises(FastarError, match="need a level"):
        exit_times(make_curves([1, 1, 1, 1]), level, drop)


def compute_step(alpha, exit_alpha):
    """Return a curve that falls from 1 to 0, and passes 0.9 at `exit_alpha`."""
    return 1 / (1 + (alpha / exit_alpha) ** 4 / 9)


def summarize_plateaus(theory, simulation):
    """Return the plateau lines of `summary` for these values on ALPHA; `theory` may be None."""

    def make_group(values):
        dims = ("replica", "alpha")[-values.ndim :]
        status = dims[:-1], np.full(values.shape[:-1], "ok")
        return xr.Dataset({"eps_g": (dims, values), "status": status}, {"alpha": ALPHA})

    groups = {"simulation": make_group(simulation)}
    if theory is not None:
        groups["theory"] = make_group(theory).assign(eps_g_err=("alpha", 0 * ALPHA))
    return [line.strip() for line in summary(xr.DataTree.from_dict(groups)) if "plateau" in line]


def parse_plateaus(lines):
    """Return the level, exit count and median exit time of each line, as rows."""
    pattern = r"plateau at (\S+): left in (\d+) .*α = (\S+)"
    return np.array([re.search(pattern, line).groups() for line in lines], float)


def add_noise(values, degrees_of_freedom, replica_count=16, seed=0):
    noise = np.random.default_rng(seed).chisquare(degrees_of_freedom, (replica_count, len(ALPHA)))
    return values * noise / degrees_of_freedom


TRANSIENT = 1 / (1 + ALPHA**2)


@pytest.mark.parametrize(
    "theory",
    [
        0.1 + TRANSIENT**0.5 / (1 + ALPHA),
        0.1 - 0.09 / (1 + ALPHA),
        0.1 + 0 * ALPHA,
        0.1 + 0.1 * np.exp(-0.1 * np.log(ALPHA / 1e3) ** 2),
    ],
    ids=["falling", "rising", "constant", "maximum"],
)
@pytest.mark.parametrize(("degrees_of_freedom", "replica_count"), [(10, 200), (50, 3), (500, 16)])
def test_a_noise_floor_is_not_a_plateau(theory, degrees_of_freedom, replica_count):
    for seed, bias in enumerate((1, 1, 0.8, 1.2)):
        simulation = add_noise(bias * theory, degrees_of_freedom, replica_count, seed)
        assert summarize_plateaus(theory, simulation) == []
        assert summarize_plateaus(None, simulation) == []


@pytest.mark.parametrize("has_theory", [True, False])
def test_each_of_several_plateaus_is_reported(has_theory):
    theory = 0.5 * compute_step(ALPHA, 3) + 0.4 * compute_step(ALPHA, 1e3)
    theory += 0.09 * compute_step(ALPHA, 1e6) + 0.01
    lines = summarize_plateaus(theory if has_theory else None, add_noise(theory, 1e4))
    expected = [[1, 16, 3.67], [0.5, 16, 1065], [0.1, 16, 1.03e6]]
    np.testing.assert_allclose(parse_plateaus(lines), expected, rtol=0.1)


def test_fluctuations_of_trapped_replicas_are_not_exits():
    trapped = 0.3 + 0.2 / (1 + ALPHA)
    escaping = trapped * compute_step(ALPHA, 1e3) + 1e-3
    simulation = add_noise(np.array([escaping] * 5 + [trapped] * 11), 50)
    assert (simulation[5:, -1] < 0.27).any()
    assert summarize_plateaus(trapped, simulation) == [
        "plateau at 0.3: left in 5 of 16 runs, never in 11"
    ]


def test_replicas_that_end_above_a_plateau_are_counted():
    theory = 0.3 + 0.2 / (1 + ALPHA)
    step = compute_step(ALPHA, 1e4)
    simulation = np.array([theory * step] * 15 + [theory * (2 - step)])
    (line,) = summarize_plateaus(theory, simulation)
    assert "left in 15 of 16 runs, never in 1 (ending above it in 1)" in line


def test_a_plateau_after_the_end_of_the_simulation_is_not_reported():
    theory = TRANSIENT**0.5 / (1 + ALPHA) + 0.1 * compute_step(ALPHA, 1e5)
    assert summarize_plateaus(theory, np.where(ALPHA < 5, add_noise(theory, 1e4), NAN)) == []
    assert summarize_plateaus(theory, np.where(ALPHA < 1e3, add_noise(theory, 1e4), NAN)) == [
        "plateau at 0.1: left in 0 of 16 runs, never in 16"
    ]


@pytest.mark.parametrize("values", [np.exp(-ALPHA), (1 + ALPHA) ** -0.02, TRANSIENT + ALPHA**-0.02])
def test_exponentials_and_slow_power_laws_have_no_plateau(values):
    assert plateau_level(xr.DataArray(values, {"alpha": ALPHA})) is None


def test_phase_retrieval_exits_the_initial_plateau_and_not_the_noise_floor():
    model = {"rule": "sgd", "activation": "square", "sphere": True, "eta": 0.04, "noise": 0.5}
    spec = {
        "model": model,
        "alpha": {"end": 200, "step": 1},
        "theory": {},
        "simulation": {"replicas": 32},
        "sweep": {"simulation.N, start.R0, simulation.end": [[100, 0.1, 200], [400, 0.05, 90]]},
    }
    result = fastar.run(spec, threads=1)
    eps_g = result["simulation"].eps_g
    initial = eps_g.isel(alpha=0).mean("replica")
    first_passage = (eps_g < 0.9 * initial).idxmax("alpha").median("replica")
    lines = [line for line in summary(result) if "plateau" in line]
    levels, counts, medians = parse_plateaus(lines).T
    np.testing.assert_allclose([levels, counts], [initial, [32, 32]], rtol=0.02)
    np.testing.assert_allclose(medians, first_passage, atol=1.5)
    exit_axes = plots.make_figure(result).axes[1]
    np.testing.assert_allclose(get_line_data(exit_axes, "median")[:, 1], medians, rtol=0.01)


@pytest.mark.filterwarnings("error")
def test_a_selected_replica_and_zero_or_missing_values_are_handled():
    theory = 0.2 * compute_step(ALPHA, 1e4) + 0.3 / (1 + ALPHA)
    (line,) = summarize_plateaus(theory, theory)
    assert parse_plateaus([line])[0] == pytest.approx([0.2, 1, 1e4], rel=0.02)
    simulation = np.array([theory, np.where(ALPHA < 1e5, theory, 0), NAN * theory])
    for reference in theory, None:
        (line,) = summarize_plateaus(reference, simulation)
        assert parse_plateaus([line])[0] == pytest.approx([0.2, 2, 1e4], rel=0.02)
    assert summarize_plateaus(0 * theory, 0 * simulation) == []
    assert summarize_plateaus(None, 0 * simulation) == []
