"""The estimate of rounding error, and the equalities that roundoff must not break."""

import numpy as np
import pytest

from fastar.numerics.ode.equalities import UNCONSTRAINED, ZERO, find_equalities, restore_equalities
from fastar.numerics.ode.jacobian import factorize_iteration_matrix
from fastar.numerics.ode.roundoff import Roundoff, compute_excess_distance, propagate_roundoff
from fastar.numerics.ode.workspace import Workspace
from tests.numerics.ode.support import Equation


def test_a_stable_mode_forgets_its_roundoff_and_a_neutral_one_accumulates_it():
    roundoff, jacobian = Roundoff.create(2), Workspace.create(np.zeros(2), 2).jacobian
    jacobian.increments[:], jacobian.matrix[0, 0], roundoff.rhs[:] = 1.0, -1e3, 1e-16
    factorize_iteration_matrix(jacobian, 5.0)
    for _ in range(100):
        propagate_roundoff(roundoff, jacobian, 10.0, 2)
    np.testing.assert_allclose(roundoff.state, [30e-16 / 1e3, 30e-16 * 1e3], rtol=1e-9)


@pytest.mark.parametrize(("rhs", "expected"), [(0.0, 1e-3), (1e-5, 9.8e-4), (1.0, 9e-4)])
def test_roundoff_excuses_only_a_limited_part_of_a_local_error(rhs, expected):
    roundoff, work = Roundoff.create(1), Workspace.create(np.zeros(1), 2)
    roundoff.rhs[0], system = rhs, Equation(None, 1.0)
    distance = compute_excess_distance(roundoff, system, work, np.array([1e-3]), 2.0, False)
    assert distance == pytest.approx(expected)


@pytest.mark.parametrize(
    ("y", "slope", "rhs", "expected"),
    [
        ([1, 1], [1, 1 + 1e-15], [1e-16, 1e-16], [UNCONSTRAINED, 0]),
        ([1, 1], [1, 1 + 1e-12], [1e-16, 1e-16], [UNCONSTRAINED] * 2),
        ([1, 1], [1e-17, 1e-30], [1e-16, 1e-46], [UNCONSTRAINED] * 2),
        ([0, 0], [1e-16, 1e-14], [1e-16, 1e-17], [ZERO, UNCONSTRAINED]),
    ],
    ids=["equal rates", "distinct rates", "one small resolved rate", "zero"],
)
def test_components_are_equal_only_if_their_rates_differ_by_roundoff(y, slope, rhs, expected):
    equalities = np.zeros(2, np.int64)
    find_equalities(*np.array([y, slope, rhs], float), equalities)
    assert equalities.tolist() == expected


def test_an_equality_is_restored_only_within_the_precision_of_the_step():
    new_y = np.array([1, 1 + 1e-15, 1 + 1e-9, 1e-15, 1e-9])
    restore_equalities(np.array([UNCONSTRAINED, 0, 0, ZERO, ZERO]), new_y, Roundoff.create(5), True)
    assert new_y.tolist() == [1, 1, 1 + 1e-9, 0, 1e-9]
