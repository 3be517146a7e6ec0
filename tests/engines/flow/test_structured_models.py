"""The flow of rules with variables, and of structured data."""

import math

import numpy as np
import pytest
from scipy.integrate import solve_ivp
from scipy.linalg import expm
from scipy.stats import binom

import fastar
from fastar import Exact, Parameter, Rule, SpecError, Variable
from fastar.toolkit import overlap
from tests.engines.flow.reference_flow import RULE, START, ReferenceFlow, T
from tests.support import AR

ALPHA = [0.0, 1.0, 5.0, 20.0]
BLOCKS = {"spectrum": [2.0, 1.0, 0.2], "shares": [1, 2, 3], "teacher_shares": [3, 0, 1]}
CLUSTERS = {"weights": [3, 1], "variances": [1.0, 0.4]}
CENTRED = {
    "plain": ({}, False),
    "sphere": ({}, True),
    "drift": ({"drift": 0.05}, False),
    "spikes": ({"spikes": [1.5, 0.4]}, False),
    "clusters": (CLUSTERS, False),
    "blocks": (BLOCKS, False),
    "all": (BLOCKS | CLUSTERS | {"spikes": [0.5, 0], "drift": 0.05}, True),
}
MEANS = {"means": [[0.5, -0.3], [-0.8, 0.2]], "variances": [[1, 0.5, 2], [0.3, 1, 1]]}
SAMPLED = {"plain": CENTRED["plain"], "all": (CENTRED["all"][0] | MEANS, True)}


def solve_flow(model, data=None, start=None, at=ALPHA, schedule=None, **options):
    spec = {"model": model, "start": start or {}, "alpha": {"at": list(at)}, "theory": options}
    spec |= {name: table for name, table in (("data", data), ("schedule", schedule)) if table}
    return fastar.run(spec)["theory"].to_dataset()


@pytest.mark.parametrize(("data", "sphere"), CENTRED.values(), ids=CENTRED)
def test_exact_flow_matches_the_reference(data, sphere):
    result = solve_flow({"rule": RULE, "T": T, "sphere": sphere}, data, START)
    assert (result.method, result.status) == ("exact", "ok")
    assert ("Q_block" in result) == ("shares" in data)
    expected = ReferenceFlow(data, sphere).solve(ALPHA)
    sampled = expected.pop("by_samples")
    for name in expected.keys() & result.keys():
        np.testing.assert_allclose(result[name], expected[name], 1e-6, 1e-8, err_msg=name)
    assert (abs(result.by_samples - sampled) < 5 * result.by_samples_err).all()
    assert (result.by_samples_err < 1e-3).all()


@pytest.mark.parametrize(("data", "sphere"), SAMPLED.values(), ids=SAMPLED)
def test_sampled_flow_matches_the_reference(data, sphere):
    model = {"rule": RULE, "T": T, "sphere": sphere}
    result = solve_flow(model, data, START, method="monte-carlo", samples=200_000)
    expected, perturbed = (
        ReferenceFlow(data | {"drift": d}, sphere).solve(ALPHA)
        for d in (data.get("drift", 0), 0.052)
    )
    for name in ("eps_g", "by_formula", "by_samples"):
        assert (abs(result[name] - expected[name]) <= 5 * result[f"{name}_err"] + 1e-14).all()
    assert (abs(result.eps_g - perturbed["eps_g"]) > 5 * result.eps_g_err).any()
    for name in expected.keys() & result.keys():
        np.testing.assert_allclose(result[name], expected[name], atol=2e-3, err_msg=name)


def test_exact_method_rejects_nonzero_means():
    with pytest.raises(SpecError, match=r"theory\.method.*data\.means"):
        solve_flow({"rule": RULE}, {"means": [[1, 0]]}, START, method="exact")


def test_right_hand_side_accepts_blocks_and_variables():
    data = CENTRED["all"][0]
    reference, rates = (
        ReferenceFlow(data, False),
        fastar.flow({"model": {"rule": RULE, "T": T}, "data": data}),
    )
    at = {name: np.array(values)[-1] for name, values in reference.solve([0.0, 1.0]).items()}
    Q, R, v, rate = at["Q_block"], at["R_block"], at["v"], at["rate"]
    dQ, dR, d_rate, dv = rates(Q, R, rate=rate, v=v)
    state, actual = (
        [*np.concatenate(a[:2], axis=2).flat, *a[2], *a[3]]
        for a in [(Q, R, v, rate), (dQ, dR, dv, d_rate)]
    )
    np.testing.assert_allclose(actual, reference.compute_rates(0, np.array(state)), atol=1e-13)
    assert len(rates(Q, R)) == 2
    with pytest.raises(SpecError, match="each of the 3 blocks"):
        rates(at["Q"], at["R"])
    with pytest.raises(SpecError, match="w: the rule has no such variable; it has v, rate"):
        rates(Q, R, w=1)


def test_scheduled_weights_and_drift_apply_from_their_breakpoints():
    schedule = {
        "data.weights": {"at": [0, 2], "values": [[1, 0], [1, 3]]},
        "data.drift": {"at": [0, 2], "values": [0, 0.1]},
    }
    model, data = {"rule": RULE, "T": T}, {"variances": [1.0, 0.4]}
    scheduled = solve_flow(model, data, START, [2.0, 6.0], schedule)
    first = solve_flow(model, data | {"weights": [1, 0]}, START, [2.0]).isel(alpha=0)
    start = {
        "Q0": first.Q.values,
        "R0": first.R.values,
        "v": first.v.values,
        "rate": first.rate.values,
    }
    second = solve_flow(model, data | {"weights": [1, 3], "drift": 0.1}, start, [0.0, 4.0])
    np.testing.assert_allclose(scheduled.eps_g, second.eps_g, rtol=1e-6)


@pytest.mark.parametrize(("blocks", "noise"), [(7, 0.3), (50, 0.0)])
def test_linear_unit_with_a_spectrum_matches_the_closed_form(blocks, noise):
    s, phi = np.geomspace(1, 1e-5, blocks), np.geomspace(1e-3, 1, blocks)
    model = {"rule": "sgd", "activation": "linear", "eta": 0.7, "noise": noise}
    at, phi = 10.0 ** np.arange(7), phi / phi.sum()
    result = solve_flow(model, {"spectrum": s.tolist(), "shares": phi.tolist()}, {"Q0": 0.5}, at)
    rates = np.diag(-1.4 * s) + 0.49 * np.outer(s * phi, s)
    fixed_point = np.linalg.solve(rates, -0.49 * s * phi * noise**2)
    expected = [
        s @ (fixed_point + expm(rates * alpha) @ (1.5 * phi - fixed_point)) / 2 for alpha in at
    ]
    np.testing.assert_allclose(result.eps_g, expected, rtol=1e-6)


def hebbian_step(x, y, p, f):
    for k in range(len(x)):
        f[k] = p.eta * x[k]


def hebbian_averages(J, B, p, response, diffusion):
    for k in range(len(J)):
        response[k, k] = p.eta
        for j in range(len(J)):
            diffusion[k, j] = p.eta**2 * overlap(J[k], J[j])


OJA = Rule(
    hebbian_step,
    error=lambda x, y, p: (x[0] - y[0]) ** 2,
    exact=Exact(hebbian_averages),
    parameters={"eta": Parameter()},
)


@pytest.mark.parametrize("method", ["exact", "monte-carlo"])
@pytest.mark.parametrize("eta", [0.5, 3.0])
def test_oja_rule_converges_to_its_analytic_fixed_point(eta, method):
    model, at = {"rule": OJA, "eta": eta, "sphere": True}, [1e3, 1e12]
    result = solve_flow(model, {"spikes": 1.2}, {"R0": 0.01}, at, method=method)
    expected = max((1.2 - eta / 2) / (1.2 * (1 + eta / 2)), 0)
    np.testing.assert_allclose(
        result.R[:, 0, 0] ** 2, expected, atol=1e-7 if method == "exact" else 2e-3
    )
    np.testing.assert_allclose(result.Q, 1, rtol=1e-14)


def test_identical_students_stay_identical_on_the_sphere_under_drift():
    model, data = {"rule": OJA, "eta": 0.5, "sphere": True}, {"spikes": 2.0, "drift": 0.01}
    duplicated = solve_flow(
        model | {"K": 2}, data, {"Q0": [[1, 1], [1, 1]], "R0": [[0.2], [0.2]]}, [10, 1e6]
    )
    np.testing.assert_allclose(duplicated.Q, 1, rtol=1e-14)
    single = solve_flow(model, data, {"R0": 0.2}, [10, 1e6])
    np.testing.assert_allclose(duplicated.R[:, 1], single.R[:, 0], rtol=1e-7)


def test_teacher_drift_moves_a_perfect_student():
    model = {"rule": "sgd", "activation": "linear", "eta": 1.0}
    result = solve_flow(model, {"drift": 0.01}, {"R0": 1.0})

    def compute_rates(_, state):
        Q, R = state
        return [2 * (R - Q) + Q - 2 * R + 1, 1 - R - 0.01 * R]

    Q, R = solve_ivp(compute_rates, (0, ALPHA[-1]), [1, 1], t_eval=ALPHA, rtol=1e-12, atol=1e-14).y
    np.testing.assert_allclose(result.eps_g, (Q - 2 * R + 1) / 2, rtol=1e-6)


def feedback_step(x, y, p, f, d):
    f[0], d.u[0] = y[0] - x[0], p.sign * p.u[0] ** p.power


def feedback_averages(J, B, p, response, diffusion, d):
    response[0, 0], response[0, 1] = -1, 1
    diffusion[0, 0] = overlap(J[0], J[0]) - 2 * overlap(J[0], B[0]) + overlap(B[0], B[0])
    d.u[0] = p.sign * p.u[0] ** p.power


FEEDBACK = Rule(
    feedback_step,
    error=lambda x, y, p: 1 + x[0] ** 2,
    exact=Exact(feedback_averages),
    parameters={"power": Parameter(), "sign": Parameter(1.0)},
    variables={"u": Variable(1.0)},
)


@pytest.mark.parametrize("method", ["exact", "monte-carlo"])
@pytest.mark.parametrize("power", [1, 2, 5])
def test_unbounded_variable_gives_status_diverged(power, method):
    result = solve_flow({"rule": FEEDBACK, "power": power}, at=[0.1, 100], method=method)
    assert result.status == "diverged"
    expected = math.exp(0.1) if power == 1 else (1 - 0.1 * (power - 1)) ** (1 / (1 - power))
    assert result.u[0, 0] == pytest.approx(expected, rel=1e-4)
    assert np.isnan(result.u[1, 0])


def test_decaying_variable_keeps_relative_precision():
    result = solve_flow({"rule": FEEDBACK, "power": 2, "sign": -1}, at=[1e4, 1e12])
    np.testing.assert_allclose(result.u[:, 0], 1 / (1 + result.alpha), rtol=1e-6)


def cluster_count_step(x, y, p, f):
    return float(p.cluster), y[0] * (p.position == 1)


def cluster_count_bag(x, y, mean, p, g, d):
    g[0], d.n[0] = mean[0] ** 2 + mean[1] * (p.position > 0), mean[0] ** 3 * p.cluster


def test_bag_mixes_clusters_and_provides_positions():
    rule = Rule(
        cluster_count_step,
        bag=cluster_count_bag,
        error=lambda x, y, p: x[0] ** 2,
        variables={"n": Variable(0.0)},
    )
    spec = {"model": {"rule": rule, "L": 3}, "data": {"weights": [0.7, 0.3], "variances": [1, 4]}}
    dQ, dR, dn = fastar.flow(spec | {"theory": {"samples": 2**20}})(1.0, 0.0, n=0)
    others, variance = np.arange(3), 0.7 + 0.3 * 4

    def compute_moment(power, own):
        return binom.pmf(others, 2, 0.3) @ ((others + own) / 3) ** power

    assert dn == pytest.approx(0.3 * compute_moment(3, 1), rel=0.01)
    assert dR == pytest.approx(variance / 9, rel=0.02)
    squares = (0.7 + 0.3 * 16 + variance**2) / 27
    assert dQ == pytest.approx(
        0.7 * compute_moment(4, 0) + 1.2 * compute_moment(4, 1) + squares, rel=0.01
    )


def test_sign_sums_with_a_spectrum_agree_with_sampling():
    model, start, data = AR | {"signal": "average"}, {"R0": 0.2}, BLOCKS | {"drift": 1e-3}
    exact = solve_flow(model, data, start, [3, 30])
    sampled = solve_flow(model, data, start, [3, 30], method="monte-carlo", samples=200_000)
    assert exact.method == "exact"
    assert (abs(exact.eps_g - sampled.eps_g) < 5 * sampled.eps_g_err).all()
    assert (
        abs(solve_flow(model, None, start, [3, 30]).eps_g - sampled.eps_g) > 5 * sampled.eps_g_err
    ).any()
