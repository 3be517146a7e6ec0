"""The bound that roundoff puts on a trajectory's ε_g, and whether ε_g is still a result.

**The bound.** The solver estimates how far roundoff has moved each component of y (see
`ode.roundoff`). ε_g is evaluated again at y plus that error and at y minus it, with the diagonal
of `across` raised by what the averages cannot resolve. The bound is `SAFETY_FACTOR` times the
larger change, plus the error of any steps for which the tolerance was relaxed.

**The decision.** While the bound is below `MAX_RELATIVE_ERROR` of ε_g, ε_g is resolved. Beyond
that there are two cases:

- ε_g is *vanishing*: it started within the bound, or approached it faster than α⁻⁵. Such a decay
  is exponential and goes on unseen, so the result stays valid. Once ε_g is within a few bounds of
  0, it is *at the floor*: it is reported as 0, and the bound covers the value that was left.
  If a schedule raises it again, it counts as vanishing until it is well resolved.
- Otherwise the result is unresolved, and the bound is inf.
"""

import math
from typing import Any

import numpy as np

from fastar.engines.flow.state_space import (
    StateSpace,
    decode_state,
    decode_students,
    factorize_state,
)
from fastar.engines.measurement.exact_error import compute_exact_error, has_error_function
from fastar.model.state import Students
from fastar.model.state.coordinates import total_overlap
from fastar.model.state.packing import SCALE_INDEX
from fastar.model.state.state import try_factorize_overlaps
from fastar.numerics.arrays import Floats
from fastar.numerics.jit.compilation import routine
from fastar.toolkit import angle

MAX_RELATIVE_ERROR = 0.03  # of ε_g
_MAX_RELATIVE_Q_ERROR = 0.01
SAFETY_FACTOR = 10.0  # the stated error over the estimated one
STATE_PRECISION = 1e-15  # relative: a few units in the last place
# The decay of ε_g is measured over each fall by this factor, and is exponential if its exponent in
# α exceeds the second number. The power laws of on-line learning have exponents up to 2.
_DECAY_RATIO, _MAX_POWER_LAW_EXPONENT = 4.0, 5.0
# Roundoff starts to slow a decay some decades above the bound, so it is classified at this many
# bounds. At 1 / MAX_RELATIVE_ERROR, about 1 in 100 random models is unresolved needlessly.
_VANISHING_RATIO = 1e3
_FLOOR_RATIO = 3.0  # of ε_g to the bound
# Two roundings can agree by chance, so an estimate is at least this fraction of the previous one.
_MEMORY = 0.25

DECAY_HISTORY = np.dtype(
    (
        np.record,
        [
            ("reference_eps_g", "f8"),  # from which the present fall is measured
            ("reference_alpha", "f8"),
            ("is_exponential", "i8"),  # whether the last complete fall was
            ("is_vanishing", "i8"),
            ("has_always_vanished", "i8"),  # since α = 0
            ("vanishing_limit", "f8"),  # above which ε_g is no longer vanishing
            ("is_at_floor", "i8"),
        ],
    )
)


@routine
def compute_eps_g_bound(
    space: StateSpace,
    history: Any,
    alpha: float,
    y: Floats,
    state_roundoff: Floats,
    step_error: float,
    scratch: Floats,
) -> float:
    """Return the bound on the error of ε_g at `y`, or inf if ε_g is unresolved.

    `step_error` is the relative error from relaxed steps. This also updates `history`, and the
    roundoff that the error norm and the guard allow for. A rule without a formula for ε_g gets 0.
    """
    settings, tolerances = space.settings[0], space.tolerances
    decode_students(space, y, space.state, space.students)
    eps_g = _compute_eps_g(space, space.students, alpha)
    change, Q_change, across_error = _perturb(space, alpha, y, state_roundoff, eps_g, scratch)
    eps_g, memory = abs(eps_g), 1.0 if history.is_at_floor else _MEMORY
    settings.across_roundoff = across_error / settings.Q
    settings.eps_g_roundoff = change = max(change, memory * settings.eps_g_roundoff)
    # The guard raises the diagonal of `across`, which must not move ε_g by more than the tolerance.
    settings.guard_slack = tolerances.relative * min(STATE_PRECISION * eps_g / (change + 1e-300), 1)
    bound = SAFETY_FACTOR * change + step_error * eps_g
    update_decay_history(history, alpha, eps_g, bound)
    if Q_change / settings.Q + step_error > _MAX_RELATIVE_Q_ERROR:
        return math.inf
    if bound > MAX_RELATIVE_ERROR * eps_g and tolerances.needs_eps_g and not history.is_vanishing:
        return math.inf
    return max(bound, 2 * eps_g * history.is_at_floor) if has_error_function(space.rule) else 0.0


@routine
def _perturb(
    space: StateSpace, alpha: float, y: Floats, roundoff: Floats, eps_g: float, moved: Floats
) -> tuple[float, float, float]:
    """Return the largest changes of ε_g, of a Q_kk and of `across`, between y and y ± `roundoff`.

    `space.students` and `eps_g` must be those of `y`. `moved` is scratch.
    """
    state, layout, tolerances = space.state, space.layout, space.tolerances
    students, others, K = space.students, space.other_students, len(space.invariants)
    eps_g_change = Q_change = across_change = 0.0
    for side in (1, -1):
        for i in range(len(y)):
            last_digits = STATE_PRECISION * y[i] * (layout.scale_power[i] < 2 and i != SCALE_INDEX)
            moved[i] = y[i] + side * (roundoff[i] + last_digits)
        decode_state(space, moved, state)
        for k in range(K):
            is_nonzero = total_overlap(students.J, k, k) > 0
            for b, share in enumerate(space.shares):
                # The sign of each component's error is unknown, and ε_g is most sensitive to this.
                error = abs(roundoff[layout.across[b, k, k]]) * math.exp(2 * y[SCALE_INDEX])
                across_change = max(across_change, error)
                unresolved = tolerances.resolution * space.settings[0].Q * share
                added = (error * (side > 0) + unresolved + space.min_Q) * is_nonzero
                state.across[b, k, k] += STATE_PRECISION * abs(state.across[b, k, k]) + added
        if tolerances.resolution:  # such formulas resolve an invariant no better than the rest
            try_factorize_overlaps(state, others, tolerances.relative, 10 * across_change)
        else:
            factorize_state(space, state, others, tolerances.relative, 10 * across_change)
        eps_g_change = max(eps_g_change, abs(_compute_eps_g(space, others, alpha) - eps_g))
        for k in range(K):
            change = total_overlap(others.J, k, k) - total_overlap(students.J, k, k)
            Q_change = max(Q_change, abs(change) - 2 * space.min_Q * len(space.shares))
    return eps_g_change, Q_change, across_change


@routine
def _compute_eps_g(space: StateSpace, students: Students, alpha: float) -> float:
    """Return ε_g or, without a formula, the sum of each teacher's angle to its nearest student."""
    if has_error_function(space.rule):
        return compute_exact_error(space.rule, space.distributions, students, alpha)
    total = 0.0
    for b in range(len(students.J)):
        for teacher in space.true_teachers:
            nearest = math.pi
            for student in students.J[b]:
                nearest = min(nearest, angle(student, teacher))
            total += nearest
    return total


@routine
def update_decay_history(history: Any, alpha: float, eps_g: float, bound: float) -> None:
    """Classify the decay of `eps_g` in `history`, a `DECAY_HISTORY`, as the module describes."""
    reference = history.reference_eps_g
    is_new = alpha > history.reference_alpha or alpha == 0  # a rejected step repeats its state
    if is_new and (eps_g >= reference or _DECAY_RATIO * eps_g < reference):
        fall = reference / eps_g if eps_g > 0 else math.inf
        history.is_exponential = (
            alpha > 0 and fall > (alpha / history.reference_alpha) ** _MAX_POWER_LAW_EXPONENT
        )
        history.reference_eps_g, history.reference_alpha = eps_g, alpha
    limit = _VANISHING_RATIO * bound
    entry = bound / MAX_RELATIVE_ERROR if alpha == 0 else limit * history.is_exponential
    if history.is_vanishing or eps_g <= entry:
        history.is_vanishing, history.vanishing_limit = True, max(history.vanishing_limit, limit)
    if eps_g > history.vanishing_limit:
        history.is_vanishing, history.vanishing_limit = False, 0.0
    history.has_always_vanished = history.is_vanishing and (
        alpha == 0 or history.has_always_vanished
    )
    history.is_at_floor = history.is_vanishing and eps_g <= _FLOOR_RATIO * bound
