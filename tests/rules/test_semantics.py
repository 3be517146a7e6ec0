"""Plain functions in a rule have Python's semantics, and decorated helpers have Numba's."""

import numpy as np
import pytest

import fastar
from tests.rules.support import OVERLAPS, compile_roles, simulate_final_Q
from tests.support import run_simulation

IMPORTS = "import numba\nfrom numba.extending import overload, register_jitable\n"


def simulate_scaled_hebb(write_model, factor, definitions="", **keys):
    return simulate_final_Q(write_model(f"f[0] = sgn(y[0]) * ({factor})", definitions) | keys)


@pytest.mark.parametrize(
    ("factor", "value"),
    [
        ("p.L**-1 + (lambda n: 2**-n)(p.L)", 0.75),
        ("(1.0, 2.0, 4.0)[p.L**2 - 5] + (-1) ** (1 - p.L) + -3 // p.L", 1.0),
        ("(y[0] > -99) + (x[0] > -99)", 2.0),
    ],
)
def test_integer_arithmetic_matches_python(write_model, factor, value):
    actual = simulate_scaled_hebb(write_model, factor, L=2)
    np.testing.assert_array_equal(
        actual, simulate_scaled_hebb(write_model, "p.eta", L=2, eta=value)
    )


@pytest.mark.parametrize(
    "factor",
    [
        "p.L ** (1 - p.L)",
        "pow(p.L, -1)",
        "p.L**70 / 1e20",
        "int(1e30 * p.L) / 1e30",
        "np.int8(90) * np.int8(p.L)",
    ],
)
def test_mismatch_of_python_and_compiled_result_is_rejected(write_model, factor):
    with pytest.raises(fastar.SpecError, match=r"rule\.py:5: `step` gives .* in Python but"):
        compile_roles(write_model(f"f[0] = {factor}") | {"L": 2}, "step")


@pytest.mark.parametrize(
    ("factor", "cause"),
    [
        ("(n + 1) * 2**31 * 2**31 / 1e19", "64 bits"),
        ("1 // (1 - n)", "ZeroDivisionError"),
    ],
)
def test_integer_error_at_a_later_alpha_fails_the_run(write_model, factor, cause):
    model = write_model(f"n = int(p.alpha / 3)\nf[0] = {factor}")
    with pytest.warns(RuntimeWarning, match=cause):
        result = run_simulation(model, {}, [2, 10], **OVERLAPS)
    assert np.isfinite(result.eps_g[:, 0]).all() and np.isnan(result.eps_g[:, 1]).all()


@pytest.mark.parametrize(
    "helper",
    [
        "@numba.njit('int64(float64)')\ndef rate(h):\n    return 2.5 * h",
        "@numba.njit(locals={'n': numba.int64})\ndef rate(h):\n    n = 2.5 * h\n    return n",
        "@numba.cfunc('int64(float64)')\ndef rate(h):\n    return 2.5 * h",
        "@numba.vectorize(['int64(float64)'])\ndef each(h):\n    return 1.5 * h\n"
        "def rate(h):\n    return each(np.full(2, h)).sum()",
        "def rate(h):\n    return 7.0\n"
        "@overload(rate)\ndef _(h):\n    return lambda h: twice(h)\n"
        "def twice(h):\n    return 2 * h",
        "@register_jitable\ndef rate(h):\n    return 2 + (int(h) + 1) ** -1",
    ],
    ids=["signature", "locals", "cfunc", "vectorize", "overload", "register_jitable"],
)
def test_decorated_helper_has_numba_semantics(write_model, helper):
    actual = simulate_scaled_hebb(write_model, "rate(p.eta)", IMPORTS + helper)
    np.testing.assert_array_equal(actual, simulate_scaled_hebb(write_model, "p.eta", eta=2.0))


def test_edited_overload_of_a_library_function_is_recompiled(write_model):
    definitions = (
        IMPORTS + "import scipy.special\noverload(scipy.special.exp2)(lambda h: lambda h: {})"
    )
    for rate in (1.0, 2.0):
        actual = simulate_scaled_hebb(
            write_model, "scipy.special.exp2(p.eta)", definitions.format(rate)
        )
        np.testing.assert_array_equal(actual, simulate_scaled_hebb(write_model, "p.eta", eta=rate))


@pytest.mark.parametrize(
    ("value", "definitions"),
    [
        ("normal()", "from numpy.random import normal"),
        ("rng.normal()", "import numpy.random as rng"),
        ("gauss(0.0, 1.0)", "from random import gauss"),
        ("u()", "from random import random as u"),
        ("g.normal()", "g = np.random.default_rng(1)"),
        ("draw()", "draw = (lambda g: lambda: g.normal())(np.random.default_rng(1))"),
        ("draw()", "def draw(source=np.random.rand):\n    return source()"),
        ("helpers.draw()", "import helpers"),
        ("draw()", IMPORTS + "draw = numba.vectorize(lambda: np.random.rand())"),
        ("draw()", IMPORTS + "def draw(): ...\noverload(draw)(lambda: lambda: np.random.rand())"),
        ("now() % 1", "from time import time as now"),
        ("OFFSET", "OFFSET = np.random.default_rng().normal()"),
    ],
)
def test_unseeded_randomness_is_rejected(write_model, tmp_path, value, definitions):
    (tmp_path / "helpers.py").write_text("from numpy.random import rand\ndraw = lambda: rand()")
    with pytest.raises(fastar.SpecError, match="would not follow the seed"):
        compile_roles(write_model(f"f[0] = {value}", definitions), "step")


@pytest.mark.parametrize("function", ["error(x, y, p)", "eps_g(J, B, p)"])
def test_unseeded_randomness_is_rejected_in_every_role(write_model, function):
    definitions = f"from numpy.random import rand\ndef {function}:\n    return rand()"
    with pytest.raises(fastar.SpecError, match=r"rule\.py:12: .*would not follow the seed"):
        simulate_final_Q(write_model(definitions=definitions))


def test_seeded_constant_named_random_is_accepted(write_model):
    definitions = "random = 2.0 + 0 * np.random.default_rng(1).normal()"
    actual = simulate_scaled_hebb(write_model, "random", definitions)
    np.testing.assert_array_equal(actual, simulate_scaled_hebb(write_model, "p.eta", eta=2.0))
