"""The panels and the summary of a rule's observables and variables."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import fastar
from fastar import FastarError, plots
from fastar.curves import summary
from fastar.plots.panels import choose_panels
from tests.engines.simulation.model_cases import BLOCKS, START, STATEFUL_MODEL
from tests.plots.support import draw_on_new_axes, get_data_lines, get_legend_labels, make_range
from tests.support import SGD

SPEC = {
    "model": STATEFUL_MODEL,
    "start": START,
    "alpha": {"end": 2, "step": 0.5},
    "simulation": {"N": 40, "replicas": 1, "method": "overlaps"},
}


def get_y_labels(result):
    return [ax.get_ylabel() for ax in plots.make_figure(result).axes if ax.get_xlabel()]


def test_each_observable_and_variable_has_a_panel_and_a_summary_line():
    result = fastar.run(SPEC | {"data": BLOCKS})
    group, (*_, agreement, v, rate) = result["simulation"], plots.make_figure(result).axes
    assert get_y_labels(result)[2:] == ["agreement", "v", "rate"]
    assert_allclose([line.get_ydata() for line in get_data_lines(v)], group.v[0].T)
    assert_allclose(get_data_lines(rate)[0].get_ydata(), group.rate[0, :, 0])
    assert_allclose(get_data_lines(agreement)[0].get_ydata(), group.agreement[0])
    assert f"  agreement = {group.agreement[0, -1]:.6g}" in summary(result)
    overlaid = plots.make_figure({"a": result, "b": result}).axes[3]
    assert len({(line.get_color(), line.get_marker()) for line in get_data_lines(overlaid)}) == 4
    with pytest.raises(FastarError, match="it has agreement, v, rate"):
        draw_on_new_axes(plots.draw_quantity, result, name="Q")


def test_quantity_panels_show_each_point_of_a_sweep():
    result = fastar.run(SPEC | {"sweep": {"model.gamma": [0.1, 0.2]}})
    assert get_y_labels(result)[1:] == ["agreement", "v", "rate"]
    ax = draw_on_new_axes(plots.draw_quantity, result, name="v")
    assert set(get_legend_labels(ax)) == {"gamma = 0.1", "gamma = 0.2", "v[0]", "v[1]"}
    assert_allclose(get_data_lines(ax)[-1].get_ydata(), result["simulation"].v[1, 0, :, 1])
    result = fastar.run(
        SPEC | {"alpha": {"at": [1]}, "sweep": {"model.gamma": make_range(0, 1, 3)}}
    )
    _, ax = plots.make_figure(result).axes
    assert_allclose(get_data_lines(ax)[0].get_ydata(), np.ravel(result["simulation"].agreement))


@pytest.mark.parametrize(("eta2", "panel_count"), [(0, 2), (0.1, 3)])
def test_constant_variable_is_not_shown(eta2, panel_count):
    result = fastar.run({"model": SGD | {"eta2": eta2}, "alpha": {"end": 1}, "theory": {}})
    assert len(choose_panels(result)) == panel_count
    assert any(line.startswith("  v = ") for line in summary(result)) == bool(eta2)
