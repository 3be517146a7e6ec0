"""Gradient descent in a network of two layers (Saad and Solla 1995; Goldt et al. 2019).

While the second layer v stays at 1, that is a soft committee machine.
"""

import math
from collections.abc import Mapping
from typing import Any

from fastar.numerics.arrays import Floats
from fastar.rules.contract import Exact, Increments, Parameter, Parameters, Rule, Variable
from fastar.rules.sgd_averages import ACTIVATIONS, ERF, LINEAR, SQUARE, TANH, averages, eps_g
from fastar.toolkit import erf, normal_pdf, tanh


def activate(h: float, activation: int) -> float:
    """Return g(`h`) for the activation function with the index `activation`."""
    if activation == ERF:
        return erf(h * math.sqrt(0.5))
    if activation == TANH:
        return tanh(h)
    if activation == SQUARE:
        return h * h
    return h if activation == LINEAR or h >= 0 else 0.0


def compute_slope(h: float, value: float, activation: int) -> float:
    """Return g′(`h`), given `value` = g(`h`)."""
    if activation == ERF:
        return 2 * normal_pdf(h)
    if activation == TANH:
        return 1 - value * value
    if activation == SQUARE:
        return 2 * h
    return 1.0 if activation == LINEAR or h >= 0 else 0.0


def compute_output(fields: Floats, v: Floats, activation: int) -> float:
    """Return the output of a network with these `fields` and the second layer `v`."""
    total = 0.0
    for i in range(len(fields)):
        total += v[i] * activate(fields[i], activation)
    return total


def step(x: Floats, y: Floats, p: Parameters, f: Floats, d: Increments) -> None:
    """Set `f` and `d.v` to the gradient steps on the squared residual of a noisy label."""
    prediction = 0.0
    for k in range(len(x)):
        f[k] = activate(x[k], p.activation)  # `f` caches g(x), which is used three times
        prediction += p.v[k] * f[k]
    residual = compute_output(y, p.v_teacher, p.activation) + p.noise * p.normal[0] - prediction
    for k in range(len(x)):
        d.v[k] = p.eta2 * residual * f[k]
        f[k] = p.eta * residual * p.v[k] * compute_slope(x[k], f[k], p.activation)


def error(x: Floats, y: Floats, p: Parameters) -> float:
    return (
        compute_output(y, p.v_teacher, p.activation) - compute_output(x, p.v, p.activation)
    ) ** 2 / 2


def get_unsupported_reason(model: Mapping[str, Any]) -> str | None:
    """Return why `averages` does not apply to `model`, or None if it does."""
    return "there are no formulas for 'tanh' units" if model["activation"] == "tanh" else None


def get_resolution(model: Mapping[str, Any]) -> float:
    """Return the smallest squared angle that `averages` resolves for `model`."""
    return 0.0 if model["activation"] in ("linear", "square") else 1e-15


def estimate_seconds(model: Mapping[str, Any]) -> float:
    """Return the approximate time of one call of `averages` for `model`."""
    K, M = model["K"], model["M"]
    if model["activation"] == "relu":
        four_field_count = math.comb(K + M, 4) - math.comb(M, 4) - K * math.comb(M, 3)
        return 2e-6 + 1e-7 * K * (K + M) ** 2 + 1e-6 * four_field_count
    if model["activation"] == "erf":
        return 1e-6 + 6e-9 * (K * (K + M)) ** 2
    return 1e-6 + 3e-9 * (K + M) ** 3


sgd = Rule(
    step,
    error=error,
    eps_g=eps_g,
    fixed={"L": 1},
    parameters={
        "eta": Parameter(at_least=0),
        "eta2": Parameter(0.0, at_least=0),
        "activation": Parameter("erf", choices=ACTIVATIONS),
        "v_teacher": Parameter(1.0, size="M"),
        "noise": Parameter(0.0, at_least=0),
        "weight_decay": Parameter(0.0, at_least=0),
    },
    variables={"v": Variable(1.0, size="K")},
    symmetric=True,
    normals=1,
    decay="weight_decay",
    exact=Exact(
        averages,
        obstacle=get_unsupported_reason,
        seconds=estimate_seconds,
        resolution=get_resolution,
    ),
)
