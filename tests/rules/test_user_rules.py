"""User-defined rules: their results, error messages, recompilation and vectorisation."""

import re
import subprocess
import sys

import numpy as np
import pytest

import fastar
from fastar.compiler import BoundRule
from fastar.compiler.codegen import WrapperDefinition, compile_wrapper
from fastar.compiler.signatures import SIGNATURES
from fastar.model import build_model
from fastar.rules.loading import load_rule
from tests.rules.support import (
    HEBB,
    OVERLAPS,
    compile_roles,
    format_rule_source,
    load_model_rule,
    simulate_final_Q,
)
from tests.support import (
    AR,
    ROOT,
    assert_same_bits,
    compute_mean_and_error,
    run_simulation,
    run_table,
    run_theory,
)

ENGINES = [
    ("theory", {"method": "monte-carlo", "samples": 1e4}),
    ("simulation", OVERLAPS),
    ("simulation", {"method": "weights", "N": 30, "replicas": 3}),
]


@pytest.mark.parametrize(("table", "options"), ENGINES)
def test_user_copy_of_ar_is_bitwise_identical(table, options):
    models = AR, AR | {"rule": f"{ROOT}/bench/user_ar.py:user_ar"}
    assert_same_bits(*(run_table(table, m, {"R0": 0.1}, [1, 30], **options) for m in models))


@pytest.mark.parametrize(
    ("body", "line", "cause"),
    [
        ("f[0] = 1.0\nf[1] = 1.0", 7, "IndexError"),
        ("f[0] = p.etta", 6, "p has no 'etta'"),
        ("f[0] = undefined(x)", 6, "NameError"),
        ("f[0] = 1.0\nf[0] = np.sqrt(x[0])", 7, "NaN"),
        ("f[0] = math.log(y[0])", 6, "ValueError"),
        ("x[0] = 0.0", 6, "read-only"),
        ("f[0] = 1.0\nf[0] = {'a': 1.0, 2: None}['a'] + len(repr(object()))", 7, "cannot compile"),
        ("f[0] = (", 6, "never closed"),
        ("f[0] = np.random.normal()", 5, "would not follow the seed"),
        ("f[0] = p.normal[0]", 6, "IndexError"),
        ("f[0] = np.empty(2).sum()", 5, "NaN"),
        ("f[0] = math.exp(1000 + y[0])", 6, "OverflowError"),
        ("f[0] = 1 / p.N", 6, "p has no 'N': in `step` it holds eta, L, alpha, Q, R, T, normal"),
        ("if x[0] > 9:\n    f[0] = p.K", 7, r"p has no 'K'.*len\(x\)"),
        ("f = p.eta * sgn(y[0])", 6, "sets no step"),
        ("if y[0] > 0:\n    f[0] = 1.0\nelse:\n    f = -np.ones(len(f))", 9, "sets no step"),
        ("f = np.zeros_like(f)\nf[0] = 1.0", 6, "sets no step"),
        ("return f[0] + p.eta * sgn(y[0])", 5, "never sets a step"),
        ("return p.eta * np.sign(y)", 5, r"must set f\[k\]"),
    ],
)
def test_rule_error_is_one_line_with_its_location(write_model, body, line, cause):
    with pytest.raises(fastar.SpecError, match=rf"rule\.py:{line}: .*{cause}") as caught:
        simulate_final_Q(write_model(body))
    assert "\n" not in str(caught.value)
    assert len(str(caught.value)) < 400


def test_step_or_bag_that_never_writes_its_output_is_rejected(write_model):
    with pytest.raises(fastar.SpecError, match="`step` never sets a step"):
        simulate_final_Q(write_model("hebb(y, f)", "def hebb(y, out):\n    out = sgn(y[0])"))
    bag = "def bag(x, y, mean, p, g):\n    return -sgn(x[0])"
    with pytest.raises(fastar.SpecError, match="`bag` never sets a step"):
        simulate_final_Q(write_model(HEBB, bag, "eps_g=eps_g, bag=bag"))


def test_rule_with_initially_zero_steps_is_accepted(write_model):
    definitions = "def late(p, out):\n    if p.alpha > 100:\n        out[:1].fill(1.0)"
    np.testing.assert_allclose(
        simulate_final_Q(write_model("late(p, f)", definitions)), 1.0, rtol=1e-6
    )


def test_only_p_alpha_makes_a_rule_time_dependent(write_model):
    definitions = (
        "import collections\nalpha = 0.5\nfixed = collections.namedtuple('C', 'alpha')(2.0)"
    )
    models = (
        write_model("f[0] = alpha * fixed.alpha * sgn(y[0])", definitions),
        write_model("f[0] = p.alpha", name="t.py"),
    )
    assert [BoundRule(build_model(load_model_rule(m), {})).reads_alpha for m in models] == [
        False,
        True,
    ]


@pytest.mark.parametrize("condition", ["True", "length(J[0]) > 7"])
def test_error_in_averages_is_attributed_to_averages(write_model, condition):
    definitions = f"""def averages(J, B, p, response, diffusion):
    response[0, 1], diffusion[0, 0] = p.eta * math.sqrt(2 / math.pi), p.eta**2
    if {condition}:
        response[1, 0] = 0.0"""
    model = write_model(HEBB, definitions, "eps_g=eps_g, exact=Exact(averages)")
    expect = pytest.raises if condition == "True" else pytest.warns
    kind = fastar.SpecError if condition == "True" else RuntimeWarning
    with expect(kind, match=r"rule\.py:14: IndexError in `averages`"):
        run_theory(model, {}, [100], method="exact")


def test_compiling_prints_nothing(write_model, capfd):
    unique = np.random.default_rng().random()  # so that it is not in the cache
    compile_roles(write_model(f"f[0] = {unique} * math.erf(x[0])"), "step")
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(("table", "options"), ENGINES)
def test_comparison_in_bag_does_not_mask_nan(write_model, table, options):
    bag = "def bag(x, y, mean, p, g):\n    g[0] = 1.0 if mean > 0 else 0.0"
    model = write_model("return np.sqrt(3 - p.alpha)", bag, "eps_g=eps_g, bag=bag")
    with pytest.warns(RuntimeWarning, match=r"rule\.py:6: .*NaN"):
        run_table(table, model, {}, [10], **options)


@pytest.mark.parametrize(("table", "options"), ENGINES)
@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("f[0] = np.sqrt(3 - p.alpha)", "NaN"),
        ("f[int(p.alpha > 3)] = 1.0", "IndexError"),
        ("assert p.alpha < 3\nf[0] = 1.0", "AssertionError"),
    ],
)
def test_runtime_rule_error_fails_the_run_and_keeps_earlier_outputs(
    write_model, body, cause, table, options
):
    with pytest.warns(RuntimeWarning, match=rf"rule\.py:6: .*{cause}"):
        result = run_table(table, write_model(body), {}, [2, 10], **options)
    assert (result["status"] == "failed").all()
    assert np.isfinite(result.eps_g[..., 0]).all()
    assert np.isnan(result.eps_g[..., 1]).all()


@pytest.mark.parametrize(
    "body",
    [
        "scratch = np.zeros(3)\nscratch[1] = sgn(y[0])\nf[:] = p.eta * scratch.sum()",
        "f[0] = p.eta * math.erf(1e300 * y[0]) * math.exp(0 * x[0])",
        "f[0] = p.eta * (2 / (1 + math.exp(-1e300 * y[0])) - 1)",
        "f[0] = p.eta * ((y[0] > 0) - (y[0] < 0))",
        "if y.sum() < 0:\n    f[0] = -p.eta\n    return\nf[0] = max(p.eta, 0.0)\nreturn 1.0",
    ],
)
def test_equivalent_step_functions_give_identical_results(write_model, body):
    np.testing.assert_array_equal(
        simulate_final_Q(write_model(body)), simulate_final_Q(write_model(HEBB))
    )


def test_editing_a_rule_a_constant_or_a_helper_changes_the_result(write_model, tmp_path):
    def simulate_variant(constant, helper, imported, sign=""):
        (tmp_path / "helpers.py").write_text(f"def rate():\n    return {imported}\n")
        definitions = (
            f"import helpers, numba\nRATE = {constant}\nown = numba.njit(lambda: {helper})"
        )
        return simulate_final_Q(
            write_model(f"f[0] = {sign}RATE * own() * helpers.rate() * sgn(y[0])", definitions)
        )

    doubled = simulate_final_Q(write_model(HEBB) | {"eta": 2.0})
    assert not np.array_equal(simulate_variant(1.0, 1.0, 1.0), doubled)
    for factors in np.eye(3) + 1:
        np.testing.assert_array_equal(simulate_variant(*factors), doubled)
    assert not np.array_equal(simulate_variant(2.0, 1.0, 1.0, sign="-"), doubled)


def test_redefining_a_helper_in_a_notebook_changes_the_result():
    notebook = {"__name__": "__main__"}
    definitions = "def rate():\n    return 1.0"
    exec(format_rule_source("f[0] = rate() * sgn(y[0])", definitions), notebook)
    before = simulate_final_Q({"rule": notebook["mine"]})
    exec("def rate():\n    return 2.0", notebook)
    assert (simulate_final_Q({"rule": notebook["mine"]}) > before).all()


COUNT_COMPILES = """
import sys
from numba.core import event
from tests.support import run_table

with event.install_recorder("numba:run_pass") as passes:
    rule, eta, L = sys.argv[1], float(sys.argv[2]), int(sys.argv[3])
    model = {"rule": rule, "eta": eta, "L": L, "T": eta}
    run_table("theory", model, {}, [1], samples=1e4)
    result = run_table("simulation", model, {}, [1], N=50 * L, method="overlaps", threads=2)
print(len(passes.buffer), result.Q.item())
"""


def test_new_process_recompiles_for_an_edit_but_not_for_a_new_value(write_model, tmp_path):
    def run_subprocess(body, eta=1, L=1):
        command = [
            sys.executable,
            "-c",
            COUNT_COMPILES,
            write_model(body)["rule"],
            str(eta),
            str(L),
        ]
        return tuple(map(float, subprocess.check_output(command, cwd=ROOT).split()))

    unique = f"{HEBB} + {1e-99 * np.random.default_rng().random()}"  # so that it is in no cache
    first, repeated, other_values = (
        run_subprocess(unique),
        run_subprocess(unique),
        run_subprocess(unique, eta=2, L=4),
    )
    edited = run_subprocess(unique.replace("p.eta", "3 * p.eta"))
    assert repeated == (0, first[1])
    assert other_values[0] == 0 < min(first[0], edited[0])
    assert edited[1] != first[1]


def test_error_is_sampled_without_a_formula(write_model):
    sampled = write_model(HEBB, options="")
    flow, result = (
        run_theory(sampled, {}, [0, 5], samples=1e5),
        run_simulation(sampled, {}, [5], N=30, replicas=32),
    )
    exact = np.arccos(flow.rho[:, 0, 0]) / np.pi
    assert np.all((abs(flow.eps_g - exact) < 5 * flow.eps_g_err) & (flow.eps_g_err < 0.005))
    mean, error = compute_mean_and_error(result.eps_g - np.arccos(result.rho[..., 0, 0]) / np.pi)
    assert abs(mean) < 4.5 * error < 0.002


@pytest.mark.parametrize(("table", "options"), ENGINES)
def test_rule_reads_current_overlaps_and_fresh_random_numbers(write_model, table, options):
    """The step is pure noise with a variance computed from Q, R and T, so that dQ/dα = 2Q."""
    body = "f[0] = math.sqrt(p.Q[0, 0]) * (p.normal[1] + 12**0.5 * (p.uniform[2] - 0.5))\n"
    body += "f[0] *= p.T[0, 0] / 4 * (abs(p.R[0, 0] - 1) < 0.5)"
    model = write_model(body, options="eps_g=eps_g, normals=2, uniforms=3") | {"T": 4.0}
    options = options | ({"N": 1000, "replicas": 64} if table == "simulation" else {"samples": 1e5})
    Q = run_table(table, model, {"R0": 1.0}, [0.5], **options).Q
    # F² has a relative variance of 1.7, and each case here averages at least 30,000 of it.
    assert Q.mean() == pytest.approx(np.e, rel=4 * (1.7 / 30_000) ** 0.5)


@pytest.mark.parametrize(
    ("name", "keys"), [("ar", {"K": 5, "M": 3, "lam": 0.1}), ("sgd", {"K": 3, "M": 3, "eta": 0.1})]
)
def test_rules_vectorise(name, keys):
    """Check the use of Numba's private API on which the speed depends."""
    bound = BoundRule(build_model(load_rule(name, ROOT), keys))
    key = f"uncached{np.random.default_rng().integers(2**62)}"
    code = compile_wrapper(
        WrapperDefinition(bound.model.rule.step, SIGNATURES["step"], bound.shape, False, key), key
    ).inspect_llvm()
    assert re.search(r"fmul <8 x double>", code)
    assert "NRT_" not in code
