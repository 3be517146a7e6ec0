"""The arrays of one step, which the steppers fill and the controllers read."""

from typing import NamedTuple, Self

import numpy as np

from fastar.numerics.arrays import Floats
from fastar.numerics.ode.jacobian import Jacobian
from fastar.numerics.ode.rkf45 import STAGE_COUNT


class Workspace(NamedTuple):
    y: Floats  # the state at the start of the step
    slope: Floats  # dy/dt there
    new_y: Floats  # the state at its end
    reference: Floats  # the state with which `new_y` is compared, to estimate its error
    stages: Floats  # of an explicit step
    table: Floats  # of an implicit step, with a row for each order
    jacobian: Jacobian
    scratch: Floats  # four rows like `y`

    @classmethod
    def create(cls, y: Floats, implicit_order: int) -> Self:
        """Return a workspace with a copy of `y`."""
        slope, new_y, reference = np.zeros((3, len(y)))
        stages, table, scratch = (np.zeros((n, len(y))) for n in (STAGE_COUNT, implicit_order, 4))
        jacobian = Jacobian.create(len(y))
        return cls(y.copy(), slope, new_y, reference, stages, table, jacobian, scratch)
