"""Each panel shows the result's numbers."""

import numpy as np
import pytest
from matplotlib.quiver import Quiver
from numpy.testing import assert_allclose, assert_array_equal

import fastar
from fastar import FastarError, plots
from fastar.curves import exit_times, fit_power_law
from tests.plots.support import (
    NO_CURVES,
    draw_on_new_axes,
    get_data_lines,
    get_legend_labels,
    get_line_data,
    get_notes,
    make_range,
    run_spec,
)
from tests.runner.execution.support import SMALL_SPEC, override_spec


def get_band_limits(band, x):
    vertices = band.get_paths()[0].vertices
    y_values = vertices[vertices[:, 0] == x, 1]
    return y_values.min(), y_values.max()


def test_theory_is_a_line_with_its_error_and_simulation_a_mean_with_its_spread():
    result = run_spec()
    theory, replicas = result["theory"].eps_g, result["simulation"].eps_g.values
    result["theory"].eps_g_err[:] = 0.01
    ax = draw_on_new_axes(plots.draw_curves, result)
    line, dots = get_data_lines(ax)
    assert_array_equal(line.get_xydata().T, [theory.alpha[1:], theory[1:]])
    assert_allclose(dots.get_ydata(), replicas.mean(axis=0)[1:])
    assert (line.get_linestyle(), dots.get_linestyle(), ax.get_xscale()) == ("-", "None", "log")
    sides, last = np.array([-1, 1]), replicas[:, -1]
    assert_allclose(get_band_limits(ax.collections[0], 100), theory.values[-1] + 0.01 * sides)
    assert_allclose(get_band_limits(ax.collections[1], 100), last.mean() + last.std(ddof=1) * sides)


def test_one_replica_can_be_selected():
    result = run_spec(theory=None).sel(replica=1)
    (dots,) = get_data_lines(draw_on_new_axes(plots.draw_curves, result))
    assert_array_equal(dots.get_ydata(), result["simulation"].eps_g[1:])


def test_dense_uniform_grid_is_subsampled_on_a_linear_axis():
    spec = override_spec(SMALL_SPEC, simulation=None) | {"alpha": {"end": 10, "step": 0.001}}
    ax = draw_on_new_axes(plots.draw_curves, fastar.run(spec, threads=1))
    alpha = get_data_lines(ax)[0].get_xdata()
    assert (ax.get_xscale(), alpha[0], alpha[-1], len(alpha)) == ("linear", 0, 10, 1000)


def test_a_theory_that_the_sweep_does_not_affect_is_drawn_once():
    ax = draw_on_new_axes(plots.draw_curves, run_spec(sweep={"simulation.N": [40, 80]}))
    assert [line.get_linestyle() for line in get_data_lines(ax)] == ["-", "None", "None"]
    assert get_legend_labels(ax) == ["N = 40", "N = 80", "theory", "simulation"]


@pytest.mark.parametrize(
    ("T", "expected_label"),
    [(0.5, "[[1, 0.5], [0.5, 1]]"), (0.12345, "#1")],
)
def test_a_swept_list_is_shown_if_it_is_short(T, expected_label):
    result = run_spec(simulation=None, sweep={"model.T": [[[1, t], [t, 1]] for t in (0, T)]})
    assert any(
        entry.endswith(expected_label)
        for entry in get_legend_labels(draw_on_new_axes(plots.draw_curves, result))
    )


def test_nan_padding_of_a_sweep_is_not_drawn():
    result = run_spec(
        theory=None, sweep={"simulation.end": [7, 100], "simulation.replicas": [1, 3]}
    )
    ax = draw_on_new_axes(plots.draw_curves, result.sel(replicas=1))
    assert [line.get_xdata()[-1] for line in get_data_lines(ax)] == [7, 100]
    assert all(np.isfinite(line.get_ydata()).all() for line in get_data_lines(ax))
    assert not ax.collections and not get_notes(ax)


def test_mean_test_error_is_drawn():
    result = run_spec(theory=None, simulation={"test_patterns": 50})
    crosses = get_data_lines(draw_on_new_axes(plots.draw_curves, result))[1]
    assert_allclose(crosses.get_ydata(), result["simulation"].eps_test.mean("replica")[1:])


def test_diverged_point_keeps_its_partial_curve_and_is_counted():
    result = run_spec(sweep={"model.lam": [0.08, 0.1]})
    result["theory"].eps_g[1, 5:] = result["simulation"].eps_g[1] = np.nan
    result["theory"].status[1], result["simulation"].status[1] = "diverged", "failed"
    ax = draw_on_new_axes(plots.draw_curves, result)
    assert len(get_data_lines(ax)) == 3 and len(get_data_lines(ax)[-1].get_xdata()) == 4
    assert get_notes(ax) == ["theory: 1 of 2 diverged\nsimulation: 3 of 6 failed"]


def test_mean_is_not_drawn_after_a_replica_diverges():
    result = run_spec(theory=None, sweep={"model.lam": [0.08, 0.1]})
    result["simulation"].eps_g[1, 0, 5:], result["simulation"].status[1, 0] = np.nan, "diverged"
    assert len(get_data_lines(draw_on_new_axes(plots.draw_curves, result))[1].get_xdata()) == 4
    assert np.isnan(
        get_data_lines(draw_on_new_axes(plots.draw_final_error, result))[0].get_ydata()[1]
    )


@pytest.mark.parametrize("draw", [plots.draw_curves, plots.draw_final_error])
def test_zeros_are_marked_without_changing_log_axis_limits(draw):
    result = run_spec(simulation=None, sweep={"model.lam": [0.06, 0.08, 0.1]})
    theory = result["theory"]
    theory.eps_g[1, -1], theory.eps_g[2, 5:], theory.eps_g_err[2, 5:] = 1e-4, 0, 1e-300
    ax = draw_on_new_axes(draw, result)
    assert ax.get_yscale() == "log" and 1e-5 < ax.get_ylim()[0] < 1e-4
    (zeros,) = (line for line in get_data_lines(ax) if line.get_marker() == "v")
    assert zeros.get_xdata()[-1] == (100 if draw is plots.draw_curves else 0.1)


def test_a_committee_shows_every_rho():
    result = run_spec(simulation=None, model={"T": [[1, 0], [0, 2]]})
    y_values = [
        line.get_ydata()[-1]
        for line in get_data_lines(draw_on_new_axes(plots.draw_order_parameters, result))
    ]
    assert_array_equal(y_values, result["theory"].rho[-1].values.ravel())


def test_an_ensemble_shows_its_cosines_and_length():
    model = {"rule": "ensemble", "teachers": 3, "R_B": 0.7, "eta": 0.1}
    result = fastar.run({"model": model, "alpha": {"end": 10}, "theory": {}}, threads=1)
    y_values = [
        line.get_ydata()[-1]
        for line in get_data_lines(draw_on_new_axes(plots.draw_order_parameters, result))
    ]
    assert y_values == [result["theory"][name][-1] for name in ("R_J", "R_BJ", "length")]


def test_power_law_spans_its_window_and_a_rejected_fit_is_not_drawn():
    eps_g = run_spec(simulation=None, alpha={"end": 1e8})["theory"].eps_g
    assert not get_data_lines(
        draw_on_new_axes(plots.draw_power_law, fit_power_law(eps_g, (10, 1e3)))
    )
    law = fit_power_law(eps_g)
    ax = draw_on_new_axes(plots.draw_power_law, law)
    alpha, y = get_data_lines(ax)[0].get_data()
    assert_allclose([alpha[0], alpha[-1], *y], [1e6, 1e8, *law(alpha)])
    assert f"{law.exponent:.2f}" in get_notes(ax)[0]


def test_the_final_error_is_sorted_along_the_sweep():
    result = run_spec(simulation=None, sweep={"model.lam": [0.1, 0.02, 0.05]})
    final = result["theory"].eps_g[:, -1].sortby("lam")
    assert_array_equal(
        get_data_lines(draw_on_new_axes(plots.draw_final_error, result))[0].get_data(),
        [final.lam, final],
    )


def test_two_long_sweeps_are_drawn_as_a_heat_map():
    sweep = {"start.Q0": make_range(2, 1, 9), "model.lam": make_range(0.01, 0.1, 10)}
    result = run_spec(simulation=None, sweep=sweep)
    ax = draw_on_new_axes(plots.draw_final_error, result)
    assert_array_equal(ax.collections[0].get_array(), result["theory"].eps_g[::-1, :, -1])
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("λ", "Q₀")


def test_exit_panel_counts_replicas_without_an_exit():
    result = run_spec(simulation={"replicas": 9}, sweep={"simulation.N": [40, 80]})
    level = result["simulation"].eps_g[0, :, -1].quantile(0.8).item() / 0.9
    times = exit_times(result["simulation"].eps_g, level)
    ax = draw_on_new_axes(plots.draw_exit_times, result, level=level)
    assert get_line_data(ax, "median")[0].tolist() == [40, np.median(times[0])]
    assert get_notes(ax)[0] == "2" and "never left" in get_legend_labels(ax)


def test_the_flow_field_has_its_directions_fixed_points_and_separatrix():
    result = run_spec(**NO_CURVES, model={"lam": 0.03}, flow_field={"points": 5})
    field, ax = result["flow_field"], draw_on_new_axes(plots.draw_flow_field, result)
    (arrows,) = (child for child in ax.collections if isinstance(child, Quiver))
    for x, y, u, v in zip(arrows.X, arrows.Y, arrows.U, arrows.V, strict=True):
        node = field.to_dataset().sel(length=x, eps_g=y)
        assert np.arctan2(v, u) == pytest.approx(np.arctan2(node.d_eps_g, node.d_length).item())
    assert_allclose(get_line_data(ax, "stable"), [[0.288094, 0.422427]], atol=1e-6)
    assert_allclose(get_line_data(ax, "saddle"), [[0.744021, 0.114887]], atol=1e-6)
    assert get_line_data(ax, "saddle")[0].tolist() in get_line_data(ax, "separatrix").tolist()


def test_fixed_points_are_drawn_against_length_or_the_swept_key():
    sweep = {"model.lam": [0.03, 0.1]}
    result = run_spec(**NO_CURVES, fixed_points={"subspace": "diagonal"}, sweep=sweep)
    along, plane, empty = (
        draw_on_new_axes(plots.draw_fixed_points, part)
        for part in (result, result.sel(lam=0.03), result.sel(lam=0.1))
    )
    assert_allclose(get_line_data(along, "stable"), [[0.03, 0.422427]], atol=1e-6)
    assert along.get_xlim()[1] > 0.1
    assert_allclose(get_line_data(plane, "saddle"), [[0.744021, 0.114887]], atol=1e-6)
    assert get_notes(along) == get_notes(plane) == ["stability is within the diagonal projection"]
    assert get_notes(empty) == ["no fixed point was found"]


def test_threshold_panel_shows_values_brackets_and_statuses():
    threshold = {"parameter": "lam", "between": [0.04, 0.1], "tolerance": 0.05}
    result = run_spec(**NO_CURVES, threshold=threshold, sweep={"model.L": [3, 5, 10]})
    group, ax = result["threshold"], draw_on_new_axes(plots.draw_threshold, result)
    assert_array_equal(get_data_lines(ax)[0].get_data(), [group.L, group["value"]])
    assert_array_equal(ax.collections[0].get_segments()[0][:, 1], [group.lower[0], group.upper[0]])
    assert (ax.get_ylabel(), get_notes(ax)) == (
        "threshold in λ",
        ["threshold: 1 of 3 none in range"],
    )
    outcomes = {
        "below": ("L", ["trapped", "", "escapes"]),
        "above": ("L", ["escapes", "", "escapes"]),
    }
    result["threshold"] = group.to_dataset().assign(outcomes)
    assert get_legend_labels(draw_on_new_axes(plots.draw_threshold, result)) == [
        "above: escapes",
        "below: trapped",
    ]
    assert get_notes(draw_on_new_axes(plots.draw_threshold, result.sel(L=3))) == [
        f"{group['value'].values[0]:.6g}"
    ]


@pytest.mark.parametrize(
    ("draw", "select", "message"),
    [
        (
            plots.draw_curves,
            lambda result: result,
            "can show 1 swept key, and the result has lam, N",
        ),
        (plots.draw_curves, lambda result: result["theory"], "expected a whole result"),
        (plots.draw_threshold, lambda result: result, "no threshold; it has theory, simulation"),
        (plots.draw_final_error, lambda result: result.isel(lam=0, N=0), "needs a swept key"),
        (plots.draw_exit_times, lambda result: result.sel(lam=0.1), "no plateau was found"),
    ],
)
def test_incompatible_result_error_names_the_cause(draw, select, message):
    result = run_spec(sweep={"model.lam": [0.08, 0.1], "simulation.N": [40, 80]})
    with pytest.raises(FastarError, match=message):
        draw_on_new_axes(draw, select(result))
