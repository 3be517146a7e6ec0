"""Chooses between the explicit and the implicit stepper, from the dominant rate of the equation.

All rates are per unit of τ. Each accepted step votes, and a majority of recent votes switches.
"""

from typing import Any

from fastar.numerics.jit.compilation import inline
from fastar.numerics.ode.integration import Integration, count_jacobian_uses
from fastar.numerics.ode.rkf45 import estimate_dominant_rate

_VOTES_TO_SWITCH = 6  # as DOPRI5 of Hairer and Wanner needs to revoke a suspicion of stiffness
# RKF45 is stable up to h × rate ≈ 3, so a slower mode never keeps a step below 0.4.
_STIFF_RATE = 8.0


@inline
def vote_after_explicit_step(run: Integration, h: float) -> None:
    """Vote for the implicit stepper if stability, not accuracy, has limited the step of size `h`.

    The implicit steps of a large system are expensive, so its threshold is higher, as long as the
    explicit steps fit in `max_attempts`. Its fast modes may lie in its smallest components.
    """
    options, use_count = run.options, count_jacobian_uses(run)
    rate = estimate_dominant_rate(h, run.work.stages, run.work.y, use_count > 1)
    threshold = min(_STIFF_RATE * use_count**2, options.max_attempts / 4)
    _count_vote(run.progress[0], rate > threshold and rate * h > 2 / options.implicit_order)


@inline
def vote_after_implicit_step(run: Integration) -> None:
    """Vote for the explicit stepper if it would be stable at the next step size."""
    progress = run.progress[0]
    rate = progress.spectral_radius * (1 + progress.t)
    _count_vote(progress, rate < _STIFF_RATE / 2 or rate * run.controller.state[0].h < 1)


@inline
def _count_vote(progress: Any, is_for_switch: bool) -> None:
    progress.switch_votes = max(progress.switch_votes + (1 if is_for_switch else -1), 0)
    if progress.switch_votes == _VOTES_TO_SWITCH:
        progress.is_stiff = not progress.is_stiff
        progress.switch_votes = progress.jacobian_uses_left = 0
        progress.is_at_rest = progress.has_slope = False
