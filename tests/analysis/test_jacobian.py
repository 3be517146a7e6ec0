"""The finite-difference Jacobian, against the closed form of one linear unit.

With a = Q − R²: dR/dα = η(1 − R), and da/dα = −2ηa + η²(a + (1 − R)²).
"""

import numpy as np
import pytest

from fastar.analysis.coordinates import Coordinates
from fastar.analysis.jacobian import ParameterStencil, StateStencil, StepSizes
from fastar.model.state import State

COORDINATES = Coordinates((np.eye(1), np.eye(1), np.zeros((0, 0))), 1, 1)


def compute_rates(states, eta):
    R, a = COORDINATES.project(*states).T
    assert (a >= 0).all() and 0 <= eta <= 2
    return np.transpose([eta * (1 - R), -2 * eta * a + eta**2 * (a + (1 - R) ** 2)])


@pytest.mark.parametrize("a", [0.5, 1e-6, 0.0])
def test_state_jacobian_up_to_the_boundary(a):
    states = COORDINATES.expand(np.array([[0.7, a]]))
    stencil = StateStencil(COORDINATES, states, np.zeros(0), StepSizes(1e-7, 1e-5), 0.0, 1.0)
    (jacobian,) = stencil.differentiate(compute_rates(stencil.points, 0.5))
    np.testing.assert_allclose(jacobian, [[-0.5, 0], [-0.15, -0.75]], atol=1e-8)


def test_stencil_keeps_identical_students_feasible():
    across_rows = np.array([[1.0, 0, 0, 0], [0, 1, 1, 0], [0, 0, 0, 1]])
    coordinates = Coordinates((np.eye(2), across_rows, np.zeros((0, 0))), 1, 2)
    identical = State(np.ones((1, 1, 2, 1)), np.ones((1, 1, 2, 2)), np.zeros((1, 0)))
    stencil = StateStencil(coordinates, identical, np.zeros(0), StepSizes(1e-7, 1e-5), 0.0)
    assert np.linalg.eigvalsh(stencil.points.across).min() > 0
    identity = stencil.differentiate(coordinates.project(*stencil.points))
    np.testing.assert_allclose(identity[0], np.eye(5), atol=1e-8)


@pytest.mark.parametrize("eta", [0.0, 0.5, 2.0])
def test_parameter_derivatives_up_to_the_ends_of_the_range(eta):
    states = COORDINATES.expand(np.array([[0.7, 0.5]]))
    stencil = ParameterStencil(*np.reshape([eta, 1e-3, 0, 2], (4, 1, 1)))
    rates = np.array([compute_rates(states, point.item()) for point in stencil.points])
    derivatives = stencil.differentiate(rates, np.zeros(1, int)).squeeze()
    np.testing.assert_allclose(derivatives, [[0.3, -1 + 1.18 * eta], [0, 1.18]], atol=1e-8)
