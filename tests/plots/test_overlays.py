"""Several results on the same axes."""

import numpy as np
import pytest
from matplotlib.colors import to_hex

import fastar
from fastar import FastarError, plots
from tests.plots.support import (
    draw_on_new_axes,
    get_data_lines,
    get_legend_labels,
    get_notes,
    make_range,
    run_spec,
)
from tests.runner.execution.support import SMALL_SPEC, invoke_cli, override_spec


def get_curves_by_color(ax):
    return {to_hex(line.get_color()): line.get_ydata() for line in get_data_lines(ax)}


def get_legend_color(ax, label):
    (key,) = (line for line in ax.lines if line.get_label() == label)
    return to_hex(key.get_color())


def run_theory(**tables):
    return run_spec(simulation=None, **tables)


def test_legend_colors_match_their_curves():
    results = {"slow": run_theory(model={"lam": 0.2}), "_fast $1$": run_theory()}
    errors, overlaps = plots.make_figure(results).axes
    assert get_legend_labels(errors) == ["slow", r" _fast \$1\$", "theory"]
    for label, result in zip(get_legend_labels(errors), results.values(), strict=False):
        y_values = get_curves_by_color(errors)[get_legend_color(errors, label)]
        np.testing.assert_array_equal(y_values, result["theory"].eps_g.values[1:])
    assert len({(line.get_color(), line.get_linestyle()) for line in get_data_lines(overlaps)}) == 4


def test_overlay_panels_depend_on_the_swept_values():
    def make_overlay(first_values, second_values):
        sweeps = {"a": first_values, "b": second_values}
        return plots.make_figure({k: run_theory(sweep={"start.Q0": v}) for k, v in sweeps.items()})

    (ax,) = make_overlay([1, 2], [2, 3]).axes
    assert get_legend_labels(ax)[:4] == ["a, Q₀ = 1", "a, Q₀ = 2", "b, Q₀ = 2", "b, Q₀ = 3"]
    assert len(get_curves_by_color(ax)) == 4
    axes = make_overlay([1, 2, 3, 4, 5], [6, 5, 4, 3]).axes
    assert [len(get_data_lines(ax)) for ax in axes] == [1, 1, 2, 2, 2, 1]
    assert axes[-1].get_title() == "Q₀ = 6" and get_legend_labels(axes[-1])[0] == "b"
    np.testing.assert_array_equal(*(line.get_ydata() for line in get_data_lines(axes[2])))
    (ax,) = make_overlay(make_range(1, 2, 9), [1.5, 3]).axes
    assert ax.get_xlabel() == "Q₀" and [len(line.get_xdata()) for line in get_data_lines(ax)] == [
        9,
        2,
    ]


def test_color_and_label_options_on_user_axes():
    result = run_theory(sweep={"start.Q0": [1, 2]})
    ax = draw_on_new_axes(plots.draw_curves, result, color=["red", "blue"])
    assert list(get_curves_by_color(ax)) == ["#ff0000", "#0000ff"]
    pale, full = get_curves_by_color(draw_on_new_axes(plots.draw_curves, result, color="red"))
    assert pale.startswith("#ff") and pale != full == "#ff0000"
    result["theory"] = result["theory"].to_dataset().assign(status=("Q0", ["ok", "diverged"]))
    ax = draw_on_new_axes(plots.draw_curves, result, label="a")
    plots.draw_curves(ax, result, label="b")
    assert len(get_curves_by_color(ax)) == 4
    assert get_notes(ax) == ["a, theory: 1 of 2 diverged\nb, theory: 1 of 2 diverged"]
    with pytest.raises(FastarError, match="neither a colour"):
        draw_on_new_axes(plots.draw_curves, result, color="reddish")


def test_plot_command_names_the_overlay_and_validates_labels(tmp_path):
    for name, lam in {"a": 0.1, "b": 0.2}.items():
        fastar.run(override_spec(SMALL_SPEC, model={"lam": lam}), tmp_path / f"{name}.h5")
    assert invoke_cli(tmp_path, "plot", "a.h5", "b.h5").stdout == "Wrote a-vs-b.png\n"
    assert "one for each" in invoke_cli(tmp_path, "plot", "a.h5", "b.h5", "--label", "x").stderr
    assert "given twice" in invoke_cli(tmp_path, "plot", "a.h5", "a.h5").stderr
