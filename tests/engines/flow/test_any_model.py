"""What must hold whatever the model. `-m slow` tries thousands of cases."""

from functools import partial

import numpy as np
import pytest

from tests.engines.flow.cases import SIZES, draw_case, permute_units, rescale_case
from tests.support import AR, compute_mean_and_error, run_simulation, run_table, run_theory

TIMES = np.array([0.01, 1, 10, 100, 1e3, 1e4, 1e6, 1e8, 1e12, 1e20])
# The default `rtol` is 10⁻⁸, and a plateau or a threshold may magnify it.
AGREEMENT = 1e-4
# A difference between students in the twelfth digit of Q0 has only four digits of its own.
AGREEMENT_FOR_SMALL_OVERLAPS = 1e-2
RARE_ERROR = 1e-4
pytestmark = pytest.mark.filterwarnings("ignore:theory.*(unresolved|undecided)")


def parametrize_seeds(quick_count, total_count):
    params = [
        pytest.param(s, marks=[pytest.mark.slow] * (s >= quick_count)) for s in range(total_count)
    ]
    return pytest.mark.parametrize("seed", params)


def draw_seeded_case(seed, quick_count, **options):
    """Return a random case and its generator. Quick cases keep to sizes that others compile."""
    rng = np.random.default_rng(seed)
    return draw_case(rng, SIZES[:2] if seed < quick_count else SIZES, **options), rng


def get_resolved(result):
    """Return where ε_g is a number. Only `unresolved` or `diverged` may end it, for good."""
    is_resolved = np.isfinite(result.eps_g) & np.isfinite(result.eps_g_err)
    assert result["status"] in (["ok"] if is_resolved.all() else ["unresolved", "diverged"])
    assert (np.diff(is_resolved.astype(int)) <= 0).all()
    return is_resolved


def assert_agree(first, second, agreement, factor=1.0):
    """Assert that two flows agree within their stated errors, as far as both are resolved."""
    is_shared = get_resolved(first) & get_resolved(second)
    # An `unresolved` flow may end sooner than the other, but a `diverged` one must not.
    assert {first["status"].item(), second["status"].item()} != {"ok", "diverged"}
    first, second = (flow.sel(alpha=is_shared.alpha[is_shared]) for flow in (first, second))
    expected, errors = factor * first.eps_g, factor * first.eps_g_err + second.eps_g_err
    assert (abs(second.eps_g - expected) <= agreement * expected + errors).all()


@pytest.mark.parametrize(
    ("status", "eps_g"),
    [("ok", [0.5, np.nan]), ("failed", [0.5, np.nan]), ("diverged", [0.5, np.nan]), ("ok", [1, 1])],
)
def test_the_comparison_fails_for_nan_and_for_a_failed_flow(status, eps_g):
    good = run_theory(AR, {}, [0, 1]).assign(eps_g=("alpha", [0.5, 0.5]))
    assert_agree(good, good, AGREEMENT)
    with pytest.raises(AssertionError):
        assert_agree(good, good.assign(status=status, eps_g=("alpha", eps_g)), AGREEMENT)


def test_few_flows_are_unresolved():
    """The comparison says nothing beyond that status, so it must be rare."""
    statuses = [
        run_theory(*draw_seeded_case(seed, 60)[0].keys, TIMES)["status"] for seed in range(60)
    ]
    assert sum(status == "unresolved" for status in statuses) <= 3


@parametrize_seeds(60, 2000)
def test_the_flow_depends_on_neither_tolerance_nor_grid_nor_numbering_nor_scale(seed):
    case, rng = draw_seeded_case(seed, 60)
    plain, sizes = run_theory(*case.keys, TIMES), abs(case.Q0[case.Q0 != 0])
    has_small_overlap = (sizes < 1e-11 * case.Q0.max()).any()
    assert_agrees_with_plain = partial(
        assert_agree,
        plain,
        agreement=AGREEMENT_FOR_SMALL_OVERLAPS if has_small_overlap else AGREEMENT,
    )
    assert_agrees_with_plain(run_theory(*case.keys, TIMES, rtol=1e-10))
    assert_agrees_with_plain(
        run_theory(*case.keys, np.union1d(TIMES, 10 ** rng.uniform(-3, 20, 30)))
    )
    assert_agrees_with_plain(run_theory(*permute_units(case, rng).keys, TIMES))
    if scaled := rescale_case(case, rng):
        assert_agrees_with_plain(run_theory(*scaled[0].keys, TIMES), factor=scaled[1])


def compute_deviations(case, other):
    """Return those of the sampled flow and the simulation of `other` from the exact flow of `case`.

    Each is in units of what is allowed.
    """
    at, N = [0.3, 2.0], 20_000
    exact = run_theory(*case.keys, at, method="exact")
    sampled = run_theory(*other.keys, at, method="monte-carlo", samples=5e4)
    mean, error = compute_mean_and_error(run_simulation(*other.keys, at, N=N, replicas=16).eps_g)
    expected, exact_error = exact.eps_g.values, exact.eps_g_err.values + 1e-14
    # The sampled flow is stepped to 10⁻³, and a simulation at a singular point is off by 1/√N.
    deviation = np.array(
        [
            abs(sampled.eps_g.values - expected)
            / (7 * sampled.eps_g_err + 5e-3 * expected + exact_error),
            abs(mean - expected) / (6 * error + 2 * expected / N**0.5 + exact_error),
        ]
    )
    # Where the exact flow has diverged, the others must have diverged too, or be about to.
    has_diverged = np.isnan(expected) & (exact["status"].item() == "diverged")
    assert sampled["status"] != "failed"
    if sampled["status"] == "undecided":  # only errors too rare for its samples excuse that
        deviation[0, sampled.eps_g.isnull() & (expected < RARE_ERROR)] = 0.0
    return np.where(has_diverged & ~(np.array([sampled.eps_g, mean]) < 1e10), 0.0, deviation)


@parametrize_seeds(10, 600)
def test_exact_sampled_and_simulated_agree(seed):
    case, _ = draw_seeded_case(seed, 10, extreme=False)
    sampled, simulated = compute_deviations(case, case)
    # A rule of signs first errs after 1/ε_g patterns, so at this N it leaves a perfect start late.
    is_delayed = (
        case.model["rule"] != "sgd" and run_theory(*case.keys, [0]).eps_g.item() < RARE_ERROR
    )
    assert (sampled <= 1).all()
    assert (simulated <= (np.inf if is_delayed else 1)).all()


def test_engines_disagree_for_a_wrong_model():
    case, _ = draw_seeded_case(0, 1, extreme=False)
    case = case._replace(model=AR, Q0=np.eye(2), R0=0.3 * np.eye(2), T=np.eye(2))
    assert (compute_deviations(case, case._replace(model=AR | {"lam": 0.5}))[:, -1] > 1).all()


@parametrize_seeds(3, 150)
def test_a_threshold_does_not_depend_on_its_bracket(seed):
    rng = np.random.default_rng(seed)
    K = int(rng.integers(1, 3))
    model = AR | {"K": K, "M": K, "L": int(rng.integers(2, 7)), "T": 10 ** rng.uniform(-6, 6)}
    Q0 = 10 ** rng.uniform(-2, 2)
    start = {"Q0": Q0, "R0": rng.uniform(0.05, 0.95) * (Q0 * model["T"]) ** 0.5}
    options = {"parameter": "lam", "kind": "learning" if seed % 3 else "fold"}
    brackets = [1e-3, 1], [10 ** rng.uniform(-6, -3), 10 ** rng.uniform(0, 9)]
    first, second = (run_table("threshold", model, start, between=b, **options) for b in brackets)
    assert first["status"] == second["status"] == "ok"
    assert first.value.item() == pytest.approx(second.value.item(), rel=2e-5, abs=0)
