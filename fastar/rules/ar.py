"""Association–Reinforcement learning in a committee (Bergmann, Kühn and Stamatescu 2009)."""

import math
from collections.abc import Mapping
from typing import Any

from fastar.numerics.arrays import Floats
from fastar.rules.ar_averages import (
    AVERAGE,
    HIDDEN_INSTANCE,
    SIGNALS,
    TIE_TOLERANCE,
    averages,
    eps_g,
)
from fastar.rules.contract import Exact, KnownTerm, Parameter, Parameters, Rule, SignsClaim
from fastar.toolkit import length, sgn


def compute_output(fields: Floats, scale: float) -> float:
    """Return the output of a committee: `scale` times the sum of the signs of `fields`."""
    total = 0.0
    for field in fields:
        total += sgn(field)
    return scale * total


def compute_residual(x: Floats, y: Floats, p: Parameters) -> float:
    """Return the teacher's output minus the student's."""
    return compute_output(y, p.teacher_scale) - compute_output(x, p.student_scale)


def hebb_term(x: Floats, y: Floats, p: Parameters, f: Floats) -> None:
    """Set `f` to the Hebbian step along each student's own output."""
    for k in range(len(x)):
        f[k] = p.lam * sgn(x[k])


def associate(x: Floats, y: Floats, p: Parameters, f: Floats) -> float:
    """Take the Hebbian step, and return the pattern's contribution to the bag's error signal."""
    hebb_term(x, y, p, f)
    residual = compute_residual(x, y, p)
    if p.signal == HIDDEN_INSTANCE:
        return residual
    return abs(residual) if abs(residual) > TIE_TOLERANCE * p.teacher_scale else 0.0


def unlearn(x: Floats, y: Floats, mean: float, p: Parameters, g: Floats) -> None:
    """Set `g` to the anti-Hebbian step, in proportion to the error signal given by `mean`."""
    if p.signal == HIDDEN_INSTANCE:
        error_signal = (mean / 2) ** 2
    elif p.signal == AVERAGE:
        error_signal = mean / 2
    else:
        error_signal = 1.0 if mean > 0 else 0.0
    for k in range(len(x)):
        g[k] = -error_signal * sgn(x[k])


def error(x: Floats, y: Floats, p: Parameters) -> float:
    return compute_residual(x, y, p) ** 2 / 4


def hebb_response(J: Floats, B: Floats, p: Parameters, response: Floats) -> None:
    """Set `response` to that of `hebb_term`."""
    for k in range(len(J)):
        response[k, k] = p.lam * math.sqrt(2 / math.pi) / length(J[k])


def get_unsupported_reason(model: Mapping[str, Any]) -> str | None:
    """Return why `averages` does not apply to `model`, or None if it does."""
    if model["signal"] != "hidden-instance":
        return f"there are no formulas for the {model['signal']!r} signal"
    return None


def estimate_seconds(model: Mapping[str, Any]) -> float:
    """Return the approximate time of one call of `averages`, mostly that of its sign moments."""
    n, M = model["K"] + model["M"], model["M"]
    six_sign_count = math.comb(n, 6) - math.comb(M, 6) - model["K"] * math.comb(M, 5)
    return 5e-8 * n**3 + 3e-7 * math.comb(n, 4) + 3e-5 * six_sign_count


ar = Rule(
    associate,
    bag=unlearn,
    error=error,
    eps_g=eps_g,
    parameters={
        "lam": Parameter(at_least=0),
        "signal": Parameter("hidden-instance", choices=SIGNALS),
        "student_scale": Parameter(lambda model: model["K"] ** -0.5, above=0),
        "teacher_scale": Parameter(lambda model: model["M"] ** -0.5, above=0),
    },
    symmetric=True,
    signs=SignsClaim(associate, unlearn, error),
    known=KnownTerm(hebb_term, hebb_response),
    exact=Exact(averages, obstacle=get_unsupported_reason, seconds=estimate_seconds, resolution=0),
)
