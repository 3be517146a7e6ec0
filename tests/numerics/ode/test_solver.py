import math
from typing import NamedTuple

import numba
import numpy as np
import pytest
from scipy.integrate import solve_ivp

from fastar.numerics.ode import rkf45
from fastar.numerics.ode.integration import (
    FINISHED,
    RUNNING,
    STEP_FAILURE,
    UNBOUNDED_ERROR,
    Integration,
)
from fastar.numerics.ode.solver import advance
from tests.numerics.ode.support import OPTIONS, Equation, integrate


def solve(equation, y, times, is_autonomous=False):
    run = integrate(equation, y, times, is_autonomous)
    return run.outputs.y, run.progress[0]


KNOWN = {
    "logistic": (lambda t, y: y * (1 - y), lambda t: np.array([1 / (1 + 4 * math.exp(-t))])),
    "rotation that speeds up": (
        lambda t, y: 2 * t * np.array([-y[1], y[0]]),
        lambda t: np.array([math.cos(t * t), math.sin(t * t)]),
    ),
}


@pytest.mark.parametrize("name", KNOWN)
def test_the_pair_has_orders_five_and_four_and_its_interpolant_four(name):
    f, exact = KNOWN[name]
    steps, errors = [0.04, 0.02, 0.01], []
    for h in steps:
        t, y = 1.0, exact(1.0)
        k, (fifth, fourth, between) = np.zeros((7, len(y))), np.zeros((3, len(y)))
        rkf45.take_rkf45_step(
            Equation(f), t, rkf45.add_log_time(t, h), y, f(t, y), k, fifth, fourth
        )
        rkf45.interpolate_step(y, h, k, 0.4, between)
        end, middle = exact(rkf45.add_log_time(t, h)), exact(rkf45.add_log_time(t, 0.4 * h))
        errors.append([np.linalg.norm(e) for e in (fifth - end, fourth - end, between - middle)])
    # The error of one step is of one order more than the method.
    orders = np.polyfit(np.log(steps), np.log(errors), 1)[0] - 1
    np.testing.assert_allclose(orders, [5, 4, 4], atol=0.25)


@pytest.mark.parametrize("name", KNOWN)
@pytest.mark.parametrize("tolerance", [1e-5, 1e-9])
def test_the_error_follows_the_tolerance(name, tolerance):
    (f, exact), times = KNOWN[name], np.linspace(0, 3, 50)
    outputs, progress = solve(Equation(f, tolerance), exact(0), times)
    assert progress["outcome"] == FINISHED
    assert abs(outputs - [exact(t) for t in times]).max() < 30 * tolerance


def test_the_guard_keeps_positive_what_goes_negative_without_it():
    """A square that shrinks to nearly nothing, at a tolerance too loose to notice."""

    def shrink(t, y):
        return 1e-4 - y / np.sqrt(abs(y) + 1e-6)

    times = np.linspace(0, 3, 301)
    assert solve(Equation(shrink, 1e-2), [1.0], times)[0].min() < 0
    outputs, progress = solve(Equation(shrink, 1e-2, is_guarded=True), [1.0], times)
    assert outputs.min() > 0
    assert progress["outcome"] == FINISHED
    assert progress["guarded"] > 0


def test_a_stiff_equation_is_followed_over_many_decades():
    """Robertson's reactions, against SciPy's Radau."""

    def reactions(t, y):
        fast, slow = 1e4 * y[1] * y[2] - 0.04 * y[0], 3e7 * y[1] ** 2
        return np.array([fast, -fast - slow, slow])

    times = np.geomspace(1e-2, 1e8, 11)
    outputs, progress = solve(Equation(reactions, 1e-9), [1, 0, 0], times, is_autonomous=True)
    expected = solve_ivp(reactions, (0, 1e8), [1, 0, 0], "Radau", times, rtol=1e-10, atol=1e-14)
    np.testing.assert_allclose(outputs, expected.y.T, atol=1e-7)
    assert progress["steps"] < 2000


def test_a_state_at_rest_takes_no_step_for_each_output():
    times = np.geomspace(1e3, 1e30, 5000)
    outputs, progress = solve(Equation(lambda t, y: 2 - y), [0.0], times, is_autonomous=True)
    np.testing.assert_allclose(outputs, 2, atol=1e-8)
    assert progress["steps"] < 200


@pytest.mark.parametrize("switch", [1000.0, 1013.7, 1099.0])
def test_a_jump_in_the_equation_is_found_from_a_state_at_rest(switch):
    times = switch + np.array([-500, 1, 3, 500])
    outputs, _ = solve(Equation(lambda t, y: (t > switch) - y), [1.0], times)
    np.testing.assert_allclose(outputs[:, 0], np.maximum(1 - np.exp(switch - times), 0), atol=1e-6)


def test_a_blow_up_ends_the_integration_and_keeps_what_came_before():
    outputs, progress = solve(Equation(lambda t, y: y * np.nan if t > 1 else y), [1.0], [0.5, 2])
    assert progress["outcome"] == STEP_FAILURE
    np.testing.assert_allclose(outputs[:, 0], [math.exp(0.5), np.nan], rtol=1e-7)


def test_integration_fails_at_max_attempts():
    _, progress = solve(Equation(lambda t, y: 1e6 * np.cos(1e6 * t) + 0 * y), [0.0], [1.0])
    assert progress["outcome"] == STEP_FAILURE
    assert progress["t"] < 0.01


def test_stalled_steps_relax_the_tolerance_until_the_error_bound_is_infinite():
    run = integrate(Equation(lambda t, y: np.cos(1e9 * t) + 0 * y), [0.0], [1.0])
    assert run.progress["outcome"] == UNBOUNDED_ERROR
    assert run.controller.state["tolerance_factor"] == 1e3


def test_a_step_truncated_at_an_output_does_not_shrink_the_next():
    times = [1.0, np.nextafter(1.0, 2.0), 2.0]
    outputs, progress = solve(Equation(lambda t, y: 1e6 * (np.cos(t) - y)), [1.0], times)
    assert progress["outcome"] == FINISHED
    assert outputs[-1, 0] == pytest.approx(math.cos(2) + 1e-6 * math.sin(2), abs=1e-7)


def test_rounding_is_measured_and_followed_into_the_state():
    """A rate that has lost eight digits, and so makes an error of 10⁻⁸ by t = 1."""
    equation = Equation(lambda t, y: (y * 1.1 * 1e8 + y) - y * 1e8 * 1.1, 1e-13)
    run = integrate(equation, [1.0], [1.0], is_autonomous=True)
    assert run.progress["steps"] < 200
    assert abs(run.outputs.y[0, 0] - math.e) < run.outputs.error_bound[0] < 1e-6


class Decay(NamedTuple):
    rate: float

    def compute_rates(self, t, y, out):
        out[0] = self.rate * (math.cos(t) - y[0])
        return True

    begin_step, compute_first_rates = Equation.begin_step, compute_rates
    move_inward, is_at_boundary = Equation.move_inward, Equation.is_at_boundary
    compute_error_bound = Equation.compute_error_bound

    def compute_distance(self, y, other):
        return abs(y[0] - other[0]) * 1e8


def test_resuming_after_every_compiled_step_gives_the_same_bits():
    compiled = numba.njit(lambda system, solver, attempts: advance(system, solver, attempts))

    def create_run():
        return Integration.create(np.zeros(1), np.linspace(0, 5, 20), False, OPTIONS)

    def get_views(run):
        return run.get_state_views() | run.get_output_views()

    whole, piecewise = create_run(), create_run()
    compiled(Decay(1e4), whole, 10**6)
    while piecewise.progress["outcome"] == RUNNING:
        saved, piecewise = get_views(piecewise), create_run()
        for name, array in get_views(piecewise).items():
            array[...] = saved[name]
        compiled(Decay(1e4), piecewise, 1)
    np.testing.assert_array_equal(piecewise.outputs.y, whole.outputs.y)
    assert 0 < whole.progress["implicit_steps"] < whole.progress["steps"]
    assert whole.outputs.y[-1, 0] == pytest.approx(math.cos(5) + 1e-4 * math.sin(5), abs=1e-7)
