"""Annotations, defaults, partials and conditionals mean in a rule what they mean in Python."""

import numpy as np
import pytest

import fastar
from fastar.compiler import BoundRule, compute_rule_identity
from fastar.model import build_model
from tests.rules.support import compile_roles, load_model_rule, simulate_final_Q

IMPORTS = """import collections, functools, typing
from functools import partial
from numba import njit
from numba.extending import overload, register_jitable
if typing.TYPE_CHECKING:
    from numpy.typing import NDArray
"""


def evaluate_step(model, x=1.5):
    """Return f[0] and the results of the compiled `step` at the field `x`, after all checks."""
    bound = BoundRule(build_model(load_model_rule(model), {}))
    bound.get_function_table("step", width=8)
    rows = bound.shape.rows
    tile = np.zeros((rows.total, 8))
    tile[0] = x
    bound._instance.apply_to_tiles("step", tile)
    return tile[rows.f, 0], tile[rows.result : rows.normal, 0].tolist()


HELPERS = {
    "annotations": ("gain(x)", "def gain(x: NDArray) -> NDArray:\n    return 2 * x[0]"),
    "annotated inner function": (
        "gain(x)",
        "def gain(x):\n    def inner(h: NDArray) -> NDArray:\n        return 2 * h\n"
        "    total: NDArray = inner(x[0])\n    return total",
    ),
    "annotated overload": (
        "gain(x[0], factor=2.0)",
        "def gain(h: NDArray, factor=1.0): ...\n@overload(gain)\n"
        "def choose(h: NDArray, factor=1.0):\n"
        "    def scale(h: NDArray, factor=1.0):\n        return factor * h\n    return scale",
    ),
    "annotated jitable": (
        "gain(x)",
        "@register_jitable\ndef gain(x: NDArray):\n    return 2 * x[0]",
    ),
    "annotated named tuple": (
        "2 * Pair(x[0], 1.0).first",
        "class Pair(typing.NamedTuple):\n    first: NDArray\n    second: float",
    ),
    "defaults": (
        "gain(x[0])",
        "def double(h):\n    return 2 * h\n"
        "def gain(h, unit=double, weights=np.ones(2), sign=sgn):\n"
        "    return weights[1] * unit(h) * sign(h)",
    ),
    "keyword-only": (
        "gain(x[0], offset=1.0) + gain(1.0, 2.0, offset=-2.0, factor=0.0)",
        "def gain(h, power=1.0, *, offset, factor=2.0):\n    return factor * (h + offset) ** power"
        " - factor",
    ),
    "variadic": (
        "total(x[0], 0.5, -0.5)",
        "def total(*terms, factor=2.0):\n    return factor * sum(terms)",
    ),
    "partial": (
        "gain(x[0]) + gain(x[0], offset=-3.0) - 1",
        "def affine(factor, h, offset):\n    return factor * h + offset\n"
        "gain = partial(affine, 2.0, offset=1.0)",
    ),
    "partial with a placeholder": (
        "gain(x[0])",
        "gain = partial(njit(lambda a, b: a / b), functools.Placeholder, 0.5)",
    ),
    "partial of a library function": ("2 * rectify(x[0])", "rectify = partial(max, 0.0)"),
    "conditional in a named tuple": (
        "2 * rectify(x[0]).second",
        "Pair = collections.namedtuple('Pair', 'first second')\n"
        "def rectify(h):\n    return Pair(h, 0 if h < 0 else 1 if h < 1 else h)",
    ),
    "conditional in an array": (
        "fill(x[0]).sum()",
        "def fill(h):\n    return np.full(2, h if h > 0 else 0)",
    ),
}


@pytest.mark.parametrize(("expression", "helper"), HELPERS.values(), ids=HELPERS)
def test_helper_compiles(write_model, expression, helper):
    assert evaluate_step(write_model(f"f[0] = {expression}", IMPORTS + helper))[0] == 3.0


@pytest.mark.parametrize(("x", "expected"), [(1.5, [1.0, 1.5]), (-1.5, [-1.5, 0.0])])
def test_step_returns_conditionals_of_mixed_types(write_model, x, expected):
    body = "f[0] = 1 if x[0] > 0 else 0.5\n"
    body += "return 1 if x[0] > 0 else x[0], x[0] if x[0] > 0 else 0"
    assert evaluate_step(write_model(body), x) == (1.0 if x > 0 else 0.5, expected)


ALL_ROLES = """
from fastar import Observable, Variable
def step(rate, x: NDArray, y, p, f, d, share=0.5, *, sign=sgn) -> NDArray:
    f[0] = share * rate * sign(y[0])
    d.clock[0] = share
def bag(x, y, mean, p, g: NDArray, *, rate):
    g[0] = rate * sgn(y[0])
def term(x, y, p, c: NDArray, rate=1.0):
    c[0] = rate * sgn(y[0])
def response(J: NDArray, B, p, out, rate=1.0):
    out[0, 1] = rate * math.sqrt(2 / math.pi) / length(B[0])
def averages(J: NDArray, B, p, out, diffusion, d, rate):
    response(J, B, p, out, rate)
    diffusion[0, 0], d.clock[0] = rate**2, 0.5
def scaled_error(x: NDArray, y, p, scale=1.0):
    return scale * error(x, y, p)
def scaled_mean(J: NDArray, B, p, *, scale=1.0):
    return scale * eps_g(J, B, p)
every_role = Rule(
    partial(step, 2.0), bag=partial(bag, rate=1.0), error=scaled_error, eps_g=scaled_mean,
    known=KnownTerm(term, response), exact=Exact(partial(averages, rate=2.0)),
    variables={"clock": Variable(0.0)},
    observables={
        "triple": Observable(partial(scaled_error, scale=3.0), partial(scaled_mean, scale=3.0))
    },
)
"""


def test_every_role_takes_annotations_defaults_and_partials(write_model):
    model = {
        "rule": write_model(definitions=IMPORTS + ALL_ROLES)["rule"].replace(":mine", ":every_role")
    }
    assert compile_roles(model, "known", "response").known
    spec = {"model": model, "alpha": {"at": [2]}, "theory": {"method": "exact"}}
    theory = fastar.run(spec, threads=1)["theory"]
    R = 4 * np.sqrt(2 / np.pi)  # the Hebb rule at rate 2
    eps_g = np.arccos(R / np.sqrt(9 + R**2)) / np.pi
    actual = [theory[name].item() for name in ("R", "eps_g", "triple", "clock")]
    np.testing.assert_allclose(actual, [R, eps_g, 3 * eps_g, 1.0], rtol=1e-6)


def test_step_with_a_default_gives_the_bits_of_a_parameter(write_model):
    definitions = "def step(x, y, p, f, rate=2.0):\n    f[0] = rate * sgn(y[0])"
    np.testing.assert_array_equal(
        simulate_final_Q(write_model(definitions=definitions)),
        simulate_final_Q(write_model() | {"eta": 2.0}),
    )


@pytest.mark.parametrize(
    "template",
    [
        "def step(x, y, p, f, rate={}):\n    f[0] = rate",
        "def step(x, y, p, f, *, rate={}):\n    f[0] = rate",
        "def scaled(rate, x, y, p, f):\n    f[0] = rate\nstep = partial(scaled, {})",
        "gain = partial(lambda rate: rate, rate={})\ndef step(x, y, p, f):\n    f[0] = gain()",
    ],
)
def test_edited_default_or_partial_argument_changes_digest_and_code(write_model, template):
    digests = set()
    for rate in (1.0, 2.0):
        model = write_model(definitions=IMPORTS + template.format(rate))
        digests.add(compute_rule_identity(load_model_rule(model)).digest)
        assert evaluate_step(model)[0] == rate
    assert len(digests) == 2


@pytest.mark.parametrize(
    ("definitions", "message"),
    [
        (
            "def scaled(rate, x, y, p, out):\n    out = rate\nstep = partial(scaled, 2.0)",
            "`out = …` makes a new variable",
        ),
        ("step = partial(step, typo=2.0)", "unexpected keyword argument 'typo'"),
        ("def step(x, y, p, f, **options):\n    f[0] = 1.0", r"`\*\*options` is not supported"),
    ],
)
def test_unsupported_signature_is_rejected(write_model, definitions, message):
    with pytest.raises(fastar.SpecError, match=rf"rule\.py:\d+: .*{message}"):
        compile_roles(write_model(definitions=IMPORTS + definitions), "step")


@pytest.mark.parametrize(
    ("call", "statement"),
    [
        ("special.erf(x[0])", "from scipy import special"),
        ("phi(x[0])", "from scipy.special import ndtr as phi"),
    ],
)
def test_scipy_function_error_points_to_the_toolkit(write_model, call, statement):
    with pytest.raises(fastar.SpecError, match=r"rule\.py:6: .*fastar\.toolkit has .*erf"):
        compile_roles(write_model(f"f[0] = {call}", statement), "step")
