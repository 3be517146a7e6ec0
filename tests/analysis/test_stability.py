"""Fixed points have the eigenvalues of the full space, and each is listed once."""

import numpy as np
import pytest

import fastar
from fastar import Rule, Variable
from tests.support import AR, run_table

SGD = {"rule": "sgd", "eta": 0.5}
TWO_LINEAR_LAYERS = SGD | {"activation": "linear", "eta2": 0.1}
SAMPLED = {"method": "monte-carlo", "samples": 2e4}


def find_points(model, status="ok", **options):
    points = run_table("fixed_points", model, threads=1, **options)
    assert points.status == status
    return points.isel(point=slice(int(points["count"])))


def compute_full_eigenvalues(model, data, point):
    """Return the eigenvalues at `point`, by central differences of `fastar.flow` in Q, R and v."""
    K, flow = model["K"], fastar.flow({"model": model, "data": data}, threads=1)
    upper = np.triu_indices(K)

    def compute_rates(state):
        Q, R, v = np.zeros((K, K)), state[len(upper[0]) : -K].reshape(K, K), state[-K:]
        Q[upper] = state[: len(upper[0])]
        dQ, dR, dv = flow(Q + np.triu(Q, 1).T, R, v=v)
        return np.concatenate([dQ[upper], dR, dv], axis=None)

    state = np.concatenate([point.Q.values[upper], point.R, point.v], axis=None)
    steps = 1e-6 * np.eye(len(state))
    jacobian = np.array([compute_rates(state + h) - compute_rates(state - h) for h in steps]) / 2e-6
    return np.linalg.eigvals(jacobian)


def test_point_that_is_stable_among_symmetric_states_is_a_saddle():
    points = find_points(SGD | {"K": 3, "M": 3})
    saddle = points.isel(point=abs(points.eps_g - 0.0189).argmin("point"))
    assert (points.subspace, points.sizes["mode"], saddle.unstable) == ("symmetric", 15, 1)
    assert saddle.eigenvalues_real[0] == pytest.approx(0.0221, abs=5e-5)
    assert points.unstable.values.tolist() == [9, 4, 1, 0]


@pytest.mark.parametrize(
    ("K", "keys", "data"),
    [
        (2, {"eta2": 0.3}, {"drift": 0.001}),
        (3, {"eta2": 0.3}, {"variances": [0.5, 1.5], "spikes": 0.3}),
        (4, {"eta2": 0.3, "sphere": True}, {}),
        (5, {"eta2": 0.3, "T": (0.8 * np.eye(5) + 0.2).tolist()}, {}),
    ],
)
def test_symmetry_blocks_give_all_eigenvalues_of_the_full_jacobian(K, keys, data):
    model = SGD | {"K": K, "M": K, "noise": 0.3} | keys
    points, checked_count = find_points(model, data=data), 0
    assert points.subspace == "symmetric"
    for _, point in points.groupby("point"):
        point = point.squeeze("point")
        Q, R, T = point.Q.values, point.R.values, point["T"].values
        if np.linalg.eigvalsh(Q - R @ np.linalg.solve(T, R.T))[0] > 1e-4:
            expected = compute_full_eigenvalues(model, data, point)
            # On the sphere, drop the zero eigenvalue of each conserved length.
            expected = expected[np.argsort(abs(expected))[K * model.get("sphere", 0) :]]
            for actual, part in (
                (point.eigenvalues_real, np.real),
                (point.eigenvalues_imag, np.imag),
            ):
                np.testing.assert_allclose(np.sort(actual), np.sort(part(expected)), atol=1e-6)
            assert point.unstable == (expected.real > 1e-6).sum()
            checked_count += 1
    assert checked_count >= 2


def test_spectrum_beyond_the_dimension_limit_of_the_full_space():
    """Linear units learn only their sum: its error decays at ηK(2 − ηK), its mean at ηK."""
    K, eta = 24, 0.02
    (values,) = find_points(
        SGD | {"activation": "linear", "K": K, "M": K, "eta": eta}
    ).eigenvalues_real
    rate, zero_count = eta * K, (K - 1) * K + (K - 1) * K // 2
    expected = np.repeat([0, -rate, -rate * (2 - rate)], [zero_count, 2 * K - 1, 1])
    np.testing.assert_allclose(values, expected, atol=1e-5)


def test_sampled_flow_has_the_stability_of_the_full_space():
    points = find_points(SGD | {"K": 3, "M": 3}, **SAMPLED)
    saddle = points.isel(point=abs(points.eps_g - 0.0189).argmin("point"))
    assert saddle.unstable == 1
    assert saddle.eigenvalues_real[0] == pytest.approx(0.0221, abs=1e-3)
    assert points.unstable[-1] == 0


def test_sampled_zero_eigenvalue_leaves_stability_undecided():
    with pytest.warns(RuntimeWarning, match="0 within its sampling error"):
        points = find_points(TWO_LINEAR_LAYERS, "undecided", **SAMPLED)
    assert sorted(points.unstable.values[1:]) == [0, 1]


@pytest.mark.parametrize("options", [{}, SAMPLED])
def test_origin_is_listed_once(options):
    points = find_points(TWO_LINEAR_LAYERS | {"noise": 0.3, "weight_decay": 0.1}, **options)
    assert points.unstable.values.tolist() == [1, 0, 0]
    assert points.Q[0] == points.R[0] == 0
    np.testing.assert_allclose(np.sort(points.R[1:], None), [-0.64192, 0.64192], rtol=2e-3)
    # At the origin, dR/dα = ηv − γR, dv/dα = η₂R, and Q − R² decays at 2γ.
    expected = np.sort([*np.roots([1, 0.1, -0.05]), -0.2])[::-1]
    np.testing.assert_allclose(points.eigenvalues_real[0], expected, atol=2e-3 if options else 1e-6)


def test_short_fixed_point_is_not_taken_for_the_origin():
    """One linear unit has R = η/(η + γ), and the origin is not fixed."""
    points = find_points(SGD | {"activation": "linear", "weight_decay": 1e5})
    np.testing.assert_allclose(points.R.squeeze("student"), [[0.5 / (0.5 + 1e5)]], rtol=1e-6)


def test_point_with_one_zero_length_student_is_listed_once():
    points = find_points(SGD | {"K": 2, "noise": 0.3, "eta2": 0.1, "weight_decay": 0.02})
    zero_counts = (np.diagonal(points.Q, axis1=1, axis2=2) < 1e-12).sum(axis=1)
    assert zero_counts.tolist() == [2, 0, 0, 1, 1]
    assert points.R[-1].sum() == pytest.approx(-points.R[-2].sum())


@pytest.mark.parametrize("activation", ["linear", "relu"])
def test_line_of_rescaled_students_is_listed_once_for_each_stability(activation):
    points = find_points(TWO_LINEAR_LAYERS | {"activation": activation})
    perfect = points.isel(point=points.eps_g < 1e-7)
    assert points.sizes["point"] == 3
    assert sorted(perfect.unstable.values) == [0, 1]
    np.testing.assert_allclose(perfect.R.squeeze() * perfect.v.squeeze(), 1, rtol=1e-6)


def test_saturated_students_are_no_family_of_fixed_points():
    points = find_points(SGD | {"K": 2, "eta2": 0.1})
    assert points.Q.max() < 1e6
    assert (points.eps_g[points.unstable == 0] < 1e-7).all()


def test_sampled_saddle_with_a_slow_mode_is_listed_once():
    points = find_points(AR | {"lam": 0.03}, method="monte-carlo", samples=5e4)
    assert (abs(points.eps_g - 0.11413) < 0.005).sum() == 1


def step_bistable_variable(x, y, p, f, d):
    d.u[0] = p.u[0] - p.u[0] ** 3


def compute_unit_error(x, y, p):
    return 1.0


def test_families_that_differ_in_a_variable_stay_apart():
    """The student never moves, so each of u = −1, 0 and 1 has a family with the same ε_g."""
    rule = Rule(step_bistable_variable, error=compute_unit_error, variables={"u": Variable(1.0)})
    with pytest.warns(RuntimeWarning, match="undecided"):
        points = find_points({"rule": rule}, "undecided", samples=1e4)
    np.testing.assert_allclose(np.sort(points.u, None), [-1, 0, 1], atol=0.02)
