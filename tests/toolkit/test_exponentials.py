import math
import re

import numpy as np
import pytest
from scipy import special

import fastar
from bench.activation_rule import build_rule_with_activation
from fastar.compiler import BoundRule
from fastar.compiler.codegen import WrapperDefinition, compile_wrapper
from fastar.compiler.signatures import SIGNATURES
from fastar.model import build_model
from fastar.toolkit import log, sigmoid, softplus, tanh
from tests.toolkit.support import compile_function

REFERENCES = {
    tanh: np.tanh,
    log: np.log,
    sigmoid: lambda x: np.exp(special.log_expit(x)),  # `expit` has no subnormal values
    softplus: lambda x: np.logaddexp(0, x),
}
COMPILED = {function: compile_function(function) for function in REFERENCES}
TINY, HUGE = 5e-324, np.finfo(float).max
MAGNITUDES = np.concatenate(
    [
        np.geomspace(TINY, HUGE / 2, 3000),
        np.linspace(0, 3, 1001),
        np.linspace(3, 760, 2001),
        1 + np.geomspace(1e-16, 1, 100),
        1 - np.geomspace(1e-16, 1, 100),
        [HUGE, np.inf, np.nan],
    ]
)
for_each_function = pytest.mark.parametrize("function", REFERENCES, ids=lambda f: f.__name__)


@for_each_function
@pytest.mark.parametrize("is_compiled", [False, True], ids=["python", "compiled"])
@pytest.mark.parametrize(
    "points",
    [
        [*MAGNITUDES.tolist(), *(-MAGNITUDES).tolist()],
        [-(2**63), -800, -3, 0, 1, 2, 2**62],
        [False, True],
    ],
    ids=["floats", "integers", "booleans"],
)
def test_relative_error_is_near_roundoff(function, is_compiled, points):
    with np.errstate(all="ignore"):
        actual = list(map(COMPILED[function] if is_compiled else function, points))
        expected = REFERENCES[function](np.array(points, np.longdouble)).astype(float)
    assert {type(value) for value in actual} == {float}
    np.testing.assert_allclose(actual, expected, rtol=5e-15, atol=2.5e-323)


def test_subnormals_and_negative_zero_are_preserved():
    assert COMPILED[tanh](TINY) == TINY
    assert math.copysign(1, COMPILED[tanh](-0.0)) == -1
    assert COMPILED[sigmoid](-744.5) == COMPILED[softplus](-744.5) == TINY


def compile_step_to_llvm(activation):
    bound = BoundRule(build_model(build_rule_with_activation(activation), {"K": 3, "M": 2}))
    key = f"uncached{np.random.default_rng().integers(2**62)}"
    definition = WrapperDefinition(
        bound.model.rule.step, SIGNATURES["step"], bound.shape, False, key
    )
    return compile_wrapper(definition, key).inspect_llvm()


@pytest.mark.parametrize(
    "activation", [*REFERENCES, math.tanh], ids=lambda f: f"{f.__module__}.{f.__name__}"
)
def test_rule_vectorises_with_toolkit_functions_but_not_with_math(activation):
    """Each activation contains a division, which shows whether the loop is vectorised."""
    assert bool(re.search(r"fdiv <8 x double>", compile_step_to_llvm(activation))) == (
        activation is not math.tanh
    )


def test_rule_may_use_log_of_zero_but_not_return_log_of_negative():
    def compute_rates(activation):
        model = {"rule": build_rule_with_activation(activation)}
        return fastar.flow({"model": model, "theory": {"samples": 1e4}})(Q=1.0, R=0.5)

    def odds_to_probability(u):
        return sigmoid(log(max(u - 2, 0.0)))

    np.testing.assert_allclose(
        compute_rates(odds_to_probability),
        compute_rates(lambda u: 1 - 1 / max(u - 1, 1.0)),
        rtol=1e-12,
    )
    with pytest.raises(fastar.RuleError, match=r"test_exponentials\.py:\d+: invalid value .* log"):
        compute_rates(lambda u: log(2 - u))
