"""The step-size controllers, on steps that are made up. Distances are in units of y."""

import math

import numpy as np
import pytest

from fastar.numerics.ode.control.base import TrialStep, propose_step_size
from fastar.numerics.ode.control.deterministic import DeterministicController
from fastar.numerics.ode.control.sampled import SampledController
from fastar.numerics.ode.jacobian import factorize_iteration_matrix
from fastar.numerics.ode.workspace import Workspace
from tests.numerics.ode.support import Equation


def submit_step(controller, error, h=0.1, noise=0.0, distance=1.0, **keys):
    """Return whether `controller` accepts a step that moves y by `distance`."""
    system, work = Equation(None, 1.0, sampling_error=noise / h), Workspace.create(np.zeros(1), 2)
    work.new_y[0], work.stages[0], work.stages[-1] = distance, 1.0, keys.get("growth", 1.0)
    work.jacobian.increments.fill(1.0)
    factorize_iteration_matrix(work.jacobian, h)
    step = TrialStep(h, h, error, 5, keys.get("is_implicit", False))
    controller.update_tolerance(system, work, step)
    return controller.adapt_step_size(system, work, step, keys.get("is_at_rest", False))


def get_field(controller, name):
    return controller.state[name].item()


@pytest.fixture
def deterministic():
    return DeterministicController.create(stall_distance=10.0)


@pytest.fixture
def sampled():
    return SampledController.create(size=1, max_tolerance=1e4)


@pytest.mark.parametrize("order", [2, 5])
@pytest.mark.parametrize("error", [0.1, 1.0, 10.0])
def test_the_proposed_step_meets_the_tolerance_with_a_margin(error, order):
    assert 0.4 < error * propose_step_size(1.0, error, order) ** order < 0.8


@pytest.mark.parametrize(
    ("error", "factor"), [(0.0, 4.0), (1e30, 0.2), (math.inf, 1 / 3), (math.nan, 1 / 3)]
)
def test_one_change_of_the_step_size_is_limited(error, factor):
    assert propose_step_size(1.0, error, 5) == pytest.approx(factor)


@pytest.mark.parametrize(
    ("error", "expected"), [(1.0, True), (1.01, False), (math.inf, False), (math.nan, False)]
)
def test_deterministic_steps_are_accepted_within_the_tolerance(deterministic, error, expected):
    assert submit_step(deterministic, error) == expected
    assert get_field(deterministic, "h") < 0.1


def test_stalled_steps_relax_the_tolerance_and_report_the_error(deterministic):
    accepted = [submit_step(deterministic, 5.0, h=1e-4) for _ in range(200)]
    assert accepted == [False] * 199 + [True]
    assert get_field(deterministic, "step_error") == 900


@pytest.mark.parametrize("keys", [{"h": 0.1}, {"distance": 20.0}, {"error": 1e-3}])
def test_steps_that_are_long_or_move_or_have_no_error_never_relax_it(deterministic, keys):
    for _ in range(500):
        submit_step(deterministic, **{"error": 0.5, "h": 1e-4} | keys)
    assert get_field(deterministic, "tolerance_factor") == 1


@pytest.mark.parametrize("error", [math.inf, math.nan])
def test_a_sampled_step_without_a_finite_error_is_rejected(sampled, error):
    assert not submit_step(sampled, error, noise=100.0)


def test_a_noisy_explicit_step_passes_but_shortens_the_next(sampled):
    assert not submit_step(sampled, 52.0, noise=100.0)
    assert submit_step(sampled, 50.0, noise=100.0)
    assert get_field(sampled, "h") < 0.05


def test_the_tolerance_never_exceeds_its_maximum(sampled):
    assert not submit_step(sampled, 1.1e4, noise=1e9)
    assert get_field(sampled, "tolerance_factor") == 1e4


def test_one_small_draw_of_the_sampling_error_is_not_trusted(sampled):
    submit_step(sampled, 0.0, noise=100.0)
    assert submit_step(sampled, 35.0, noise=20.0)
    assert not submit_step(sampled, 35.0, noise=1.0)


def test_exponential_growth_is_resolved_even_if_the_error_estimate_is_zero(sampled):
    assert not submit_step(sampled, 0.0, distance=1e3, growth=math.exp(8 / 3))
    assert submit_step(sampled, 0.0, distance=1e3, growth=math.exp(0.5))
    assert get_field(sampled, "step_error") == pytest.approx(0.5**5)


def test_repeated_implicit_rejections_are_a_stall_which_progress_ends(sampled):
    stalls = []
    for distance in [1.0] * 2 + [1e4] * 4:
        submit_step(sampled, 1e3, noise=100.0, distance=distance, is_implicit=True)
        stalls.append(get_field(sampled, "is_stalled"))
    assert stalls == [0, 1, 1, 1, 1, 0]


def test_a_stall_ends_after_many_accepted_steps(sampled):
    for error in [1e3] * 2 + [0.0] * 40:
        submit_step(sampled, error, noise=100.0, is_implicit=True)
    assert 0 < get_field(sampled, "epoch") < 10 and not get_field(sampled, "is_stalled")


@pytest.mark.parametrize(
    ("keys", "expected"),
    [({}, 1), ({"is_implicit": True}, 1), ({"is_implicit": True, "is_at_rest": True}, 0)],
)
def test_new_samples_follow_each_step_that_moves(sampled, keys, expected):
    assert submit_step(sampled, 0.05, **keys)
    assert get_field(sampled, "epoch") == expected


def test_many_short_steps_raise_the_tolerance_and_the_rate_floor(sampled):
    assert not submit_step(sampled, 10.0, h=1e-4, noise=1e-4)
    first_floor = sampled.get_rate_floor(0)
    for _ in range(2000):
        is_accepted = submit_step(sampled, 10.0, h=1e-4, noise=1e-4)
    assert is_accepted and get_field(sampled, "step_error") >= 20
    assert first_floor < 1 < sampled.get_rate_floor(0)
