"""One implicit step, for stiff intervals: the linearly implicit Euler method, extrapolated.

See Hairer and Wanner, Solving Ordinary Differential Equations II, section IV.9. It steps in t.
"""

from fastar.numerics.arrays import Floats
from fastar.numerics.jit.compilation import routine
from fastar.numerics.ode.jacobian import (
    Jacobian,
    factorize_iteration_matrix,
    solve_iteration_matrix,
)
from fastar.numerics.ode.system import System


@routine
def take_extrapolated_step(
    system: System,
    t: float,
    end: float,
    y: Floats,
    slope: Floats,
    is_autonomous: bool,
    jacobian: Jacobian,
    min_substep_count: int,
    table: Floats,
    state: Floats,
    rates: Floats,
) -> tuple[bool, int]:
    """Step from `y` at `t`, where dy/dt is `slope`, to `end`, at the order len(`table`).

    Row r of `table` starts as the result of `min_substep_count` + r Euler substeps. Extrapolation
    leaves the solution in row 0, and that of the next lower order in row 1. `state` and `rates`
    are scratch. Return whether all stages lay in the domain, and the number of evaluations of f.
    """
    evaluation_count = 0
    for last in range(len(table)):
        substep_count = min_substep_count + last
        h = (end - t) / substep_count
        factorize_iteration_matrix(jacobian, h)
        change = table[last]  # kept apart from y, whose roundoff the extrapolation would amplify
        change.fill(0.0)
        for substep in range(substep_count):
            for i in range(len(y)):
                state[i], rates[i] = y[i] + change[i], slope[i]
            if substep or not is_autonomous:
                evaluation_count += 1
                if not system.compute_rates(min(t + (substep + 1) * h, end), state, rates):
                    return False, evaluation_count
            solve_iteration_matrix(jacobian, rates)
            for i in range(len(y)):
                change[i] += h * rates[i]
        for row in range(last - 1, -1, -1):  # the Aitken–Neville scheme, towards h = 0
            for i in range(len(y)):
                finer, count = table[row + 1, i], min_substep_count + row
                table[row, i] = finer + (finer - table[row, i]) * count / (last - row)
    for i in range(len(y)):
        table[0, i], table[1, i] = y[i] + table[0, i], y[i] + table[1, i]
    return True, evaluation_count
