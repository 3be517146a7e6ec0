"""Fixed points and thresholds with variables, the sphere and `[data]`."""

import math

import numpy as np
import pytest

import fastar
from fastar import Exact, Observable, Parameter, Rule, Variable
from fastar.toolkit import overlap
from tests.support import SGD

LINEAR = {"rule": "sgd", "activation": "linear", "eta": 0.5}
SQUARE = {"rule": "sgd", "activation": "square", "sphere": True, "eta": 0.04, "noise": 0.5}


def run_table(table, model, options=None, **tables):
    return fastar.run({"model": model, table: options or {}, **tables})[table].to_dataset()


def find_points(model, options=None, **tables):
    points = run_table("fixed_points", model, options, **tables)
    return points.isel(point=slice(int(points["count"])))


def select_stable(points):
    return points.isel(point=points.unstable == 0)


def assert_converges_to_stable_point(model, names, **tables):
    end = run_table("theory", model, alpha={"at": [1e9]}, **tables).isel(alpha=0)
    points = select_stable(find_points(model, **tables))
    point = points.isel(point=int(abs(points.eps_g - end.eps_g).values.argmin()))
    for name in ("eps_g", *names):
        actual, expected = (np.sort(abs(each[name].values), None) for each in (point, end))
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-7, err_msg=name)


def step_hebb(x, y, p, f):
    f[0] = p.eta * x[0]


def average_hebb(J, B, p, response, diffusion):
    response[0, 0], diffusion[0, 0] = p.eta, p.eta**2 * overlap(J[0], J[0])


def compute_power(x, y, p):
    return x[0] ** 2


def compute_mean_power(J, B, p):
    return overlap(J[0], J[0])


OJA = {
    "rule": Rule(
        step_hebb,
        error=compute_power,
        eps_g=compute_mean_power,
        exact=Exact(average_hebb),
        parameters={"eta": Parameter()},
        observables={"power": Observable(compute_power, compute_mean_power)},
    ),
    "eta": 0.5,
    "sphere": True,
}


def test_square_unit_fixed_points_on_sphere():
    """dR/dα = ηR [4(1 − 6η)(1 − R²) − 2ησ²], of Arnaboldi et al. (2023)."""
    points, (eta, variance) = find_points(SQUARE), (0.04, 0.25)
    growth = eta * (4 * (1 - 6 * eta) - 2 * eta * variance)
    assert (points.sizes["point"], points.sizes["mode"]) == (3, 1)
    np.testing.assert_allclose(points.eps_g[1:], eta * variance / (1 - 6 * eta), rtol=1e-6)
    np.testing.assert_allclose(points.eigenvalues_real[:, 0], growth * np.r_[1, -2, -2], rtol=1e-5)


def test_learning_on_sphere_means_persistent_overlap():
    options = {"parameter": "eta", "between": [0.01, 0.5]}
    result = run_table("threshold", SQUARE, options, start={"R0": 0.1})
    assert result.value.item() == pytest.approx(4 / (24 + 2 * 0.25), rel=2e-5)
    assert (result.below, result.above) == ("keeps an overlap", "loses the teachers")


@pytest.mark.parametrize("Q0", [1.0, 1e4])
def test_oja_fixed_points_scale_with_radius(Q0):
    points = select_stable(find_points(OJA, data={"spikes": 2.0}, start={"Q0": Q0}))
    squared_overlap = (2 - 0.25) / (2 * (1 + 0.25))
    np.testing.assert_allclose(points.R[:, 0, 0] ** 2, [Q0 * squared_overlap] * 2, rtol=1e-6)
    np.testing.assert_allclose(points.power, Q0 * (1 + 2 * squared_overlap), rtol=1e-6)


@pytest.mark.parametrize("parameter", ["data.spikes", "data.spikes[1]"])
def test_oja_spike_detection_threshold(parameter):
    options = {"parameter": parameter, "between": [0, 3], "tolerance": 1e-4}
    result = run_table("threshold", OJA | {"M": 2}, options, start={"R0": [[0.1, 0.1]]})
    assert result.value.item() == pytest.approx(0.25, rel=2e-4)


def compute_drift_error(eta, drift):
    """Return the stationary ε_g of dR/dα = η(1 − R) − δR, dε_g/dα = −η(2 − η) ε_g + δR."""
    return drift * eta / (eta + drift) / (eta * (2 - eta))


def test_linear_unit_tracks_drifting_teacher():
    points = find_points(LINEAR, data={"drift": 0.1})
    np.testing.assert_allclose(points.eps_g, [compute_drift_error(0.5, 0.1)], rtol=1e-6)
    np.testing.assert_allclose(points.eigenvalues_real, [[-0.6, -0.75]], rtol=1e-6)
    options = {"kind": "error", "alpha": 1e3, "eps_g": compute_drift_error(0.5, 0.3)}
    result = run_table(
        "threshold", LINEAR, options | {"parameter": "data.drift", "between": [0, 1]}
    )
    assert result.value.item() == pytest.approx(0.3, rel=2e-5)


def test_clusters_bound_the_rate_by_their_second_moment():
    """The error decays at the rate 2η⟨s⟩ − η²⟨s²⟩."""
    options = {"parameter": "data.weights[1]", "between": [0, 5]}
    data = {"weights": [2, 1], "variances": [1, 6]}
    result = run_table("threshold", LINEAR, options, data=data)
    assert result.value.item() == pytest.approx(2 * (1 - 0.25) / (9 - 6), rel=2e-5)


def test_constant_variable_keeps_initial_value_and_has_no_mode():
    points = find_points(LINEAR, start={"v": 0.5})
    assert points.sizes["mode"] == 2
    np.testing.assert_allclose([points.v.item(), points.R.item()], [0.5, 2], rtol=1e-6)


def test_only_conserved_start_keys_are_sweep_axes():
    sweep = {"start.v": [1.0, 2.0], "start.R0": [0.0, 0.1], "start.Q0": [1.0, 2.0]}
    tables = {"sweep": sweep, "theory": {}, "alpha": {"at": [1]}}
    assert run_table("fixed_points", LINEAR, **tables)["count"].dims == ("start_v",)
    assert run_table("fixed_points", SQUARE, **tables)["count"].dims == ("start_v", "Q0")


@pytest.mark.parametrize(
    ("keys", "tables", "subspace"),
    [
        ({"eta2": 0.5, "noise": 0.3}, {}, "symmetric"),
        ({"eta2": 1e-3, "noise": 0.3, "K": 1, "M": 1, "v_teacher": 3}, {}, "symmetric"),
        ({"v_teacher": [1, 0.5]}, {}, "full"),
        ({}, {"data": {"spikes": [1, 0], "drift": 0.001}}, "full"),
        ({"sphere": True}, {"start": {"Q0": [[1, 0], [0, 1.5]]}}, "full"),
    ],
)
def test_long_trajectory_converges_to_stable_point(keys, tables, subspace):
    model, tables = SGD | keys, tables | {"start": {"R0": 0.5} | tables.get("start", {})}
    assert run_table("fixed_points", model, **tables).subspace == subspace
    assert_converges_to_stable_point(model, ("Q", "R", "v"), **tables)


def test_unit_permutation_includes_variables():
    """The perfect students have v = (1, 0.5) or (0.5, 1), each with either sign."""
    model = SGD | {"v_teacher": [1, 0.5]}
    points = select_stable(find_points(model, start={"v": [0.5, 1]}))
    assert points.eps_g[-1] < 1e-12
    np.testing.assert_allclose(points.R[-1], [[0, 1], [1, 0]], atol=1e-6)


def step_adaptive(x, y, p, f, d):
    residual = y[0] + p.normal[0] - x[0]
    f[0] = p.rate[0] / p.scale * residual
    d.rate[0] = p.scale * residual**2 / 4 - p.rate[0]
    d.counter[0] = 1.0 if abs(residual) < p.cutoff else 0.0


def compute_squared_error(x, y, p):
    return (x[0] - y[0]) ** 2 / 2


ADAPTIVE = {
    "rule": Rule(
        step_adaptive,
        error=compute_squared_error,
        parameters={"scale": Parameter(1.0), "cutoff": Parameter(0.0)},
        variables={"rate": Variable(1.0), "counter": Variable(0.0)},
        normals=1,
    )
}


@pytest.mark.slow
def test_sampled_variable_has_its_own_scale():
    """With η = (1 + 2ε_g)/4 and 2ε_g = η/(2 − η), η is 1 − √½ or 1 + √½."""
    points = find_points(ADAPTIVE | {"scale": 1e-6}, {"samples": 2e4}, start={"rate": 1e-6})
    assert points.sizes["mode"] == 3
    assert select_stable(points).rate.item() / 1e-6 == pytest.approx(1 - math.sqrt(0.5), rel=0.01)


def test_rarely_updated_variable_fails_with_warning():
    with pytest.warns(match="moves `counter` so rarely"):
        assert (
            run_table("fixed_points", ADAPTIVE | {"cutoff": 0.003}, {"samples": 2e4}).status
            == "failed"
        )


BLOCKS = {"data": {"spectrum": [1, 2]}}
FOLD = {"kind": "fold", "between": [0, 1], "subspace": "symmetric"}


@pytest.mark.parametrize(
    ("table", "keys", "options", "tables", "cause"),
    [
        ("fixed_points", {}, {}, BLOCKS, "one block"),
        ("flow_field", {}, {}, BLOCKS, "one block"),
        ("threshold", {}, FOLD | {"parameter": "eta"}, BLOCKS, "one block"),
        ("flow_field", {"sphere": True}, {}, {}, "model.sphere"),
        ("flow_field", {"eta2": 1}, {}, {}, "moves `v`"),
        ("flow_field", {}, {}, {"data": {"spikes": [1, 2]}}, "alike"),
        ("fixed_points", {}, {"subspace": "symmetric"}, {"start": {"v": [1, 2]}}, "alike"),
        ("threshold", {}, FOLD | {"parameter": "v_teacher[0]"}, {}, "alike"),
        ("threshold", {}, FOLD | {"parameter": "v_teacher[2]"}, {}, r"last entry is v_teacher\[1"),
        ("threshold", {}, FOLD | {"parameter": "eta[0]"}, {}, "eta is one number"),
        ("threshold", {}, FOLD | {"parameter": "drift"}, {}, "Did you mean 'data.drift'"),
        ("threshold", {}, FOLD | {"parameter": "data.weights"}, {}, "one cluster"),
        ("threshold", {}, {"parameter": "data.drift", "between": [-1, 1]}, {}, "at least 0"),
    ],
)
def test_unsupported_options_raise_spec_error(table, keys, options, tables, cause):
    with pytest.raises(fastar.SpecError, match=f"{table}.*{cause}"):
        run_table(table, SGD | keys, options, **tables)
