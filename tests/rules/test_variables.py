"""Validation of rules that use variables, list parameters, clusters and tuples."""

import math
import subprocess
import sys

import pytest

import fastar
from fastar.compiler import BoundRule
from fastar.model import build_model
from tests.rules.support import (
    HEBB,
    SYMMETRIC_ERROR,
    TWO_BY_TWO,
    compile_roles,
    format_rule_source,
    load_model_rule,
)
from tests.support import ROOT, run_theory

CLUSTERS = {"data.weights": [1, 1, 1]}
RATE = "variables={'rate': Variable(0.5)}"
PER_UNIT = (
    "symmetric=True, normals='K', uniforms='M', variables="
    "{'v': Variable(1.0, 'K'), 'u': Variable(0.0, 'M'), 'rate': Variable([0.5, 0.2], 2)}"
)
# Each value of η except 1 enables one error in these rules, so all cases share compiled code.
SYMMETRIC_STEP = """for k in range(len(x)):
    f[k] = p.gain[k] * p.v[k] * p.normal[k] + p.rate[1] + p.position + p.cluster
    for j in range(len(x)):
        d.J[k, j] = x[k] * x[j] ** 2
    for m in range(len(y)):
        d.v[k] += x[k] * y[m] * p.u[m]
        d.u[m] += y[m] * p.uniform[m]
    d.rate[1] += 1e-20 * x[k]
d.v[0] += 1e-3 * (p.eta == 2 and p.v[0] < 0)
d.rate[0] = 1e-20 * y[0] * (p.eta == 3)
d.J[0, 1] *= p.eta != 4
f[0] += p.eta == 5 and p.position == 3 and p.cluster == 2
f[0] += p.rate[0] * (p.eta == 6)
"""
GAIN = 'parameters={"gain": Parameter(1.0, size="K"), '


@pytest.fixture
def write_model(tmp_path):
    """Override the shared fixture with one whose `step` takes `d`."""

    def write_model(*args, parameters="parameters={"):
        text = (
            format_rule_source(*args)
            .replace("p, f):", "p, f, d):")
            .replace("parameters={", parameters)
        )
        text = text.replace("Parameter, Rule", "Observable, Parameter, Rule, Variable")
        (tmp_path / "rule.py").write_text(text)
        return {"rule": f"{tmp_path / 'rule.py'}:mine"}

    return write_model


def test_per_unit_arrays_are_permuted_with_their_unit(write_model):
    model = write_model(SYMMETRIC_STEP, SYMMETRIC_ERROR, PER_UNIT, parameters=GAIN)
    assert compile_roles(
        model | CLUSTERS | {"K": 3, "M": 3, "L": 4, "gain": [1, 2, 3]}, "step"
    ).step


@pytest.mark.parametrize(
    ("eta", "message"),
    [
        (2, r"the d\.v of `step`.*students.* v = \["),
        (3, r"the d\.rate of `step`.*teachers"),
        (4, r"the d\.J of `step`.*students"),
        (5, r"but `step`.*p\.cluster = 2"),
        (6, "if `rate` has a number for each unit.* 'K'"),
    ],
)
def test_false_symmetry_claim_is_rejected(write_model, eta, message):
    model = write_model(SYMMETRIC_STEP, SYMMETRIC_ERROR, PER_UNIT, parameters=GAIN) | {"eta": eta}
    with pytest.raises(fastar.SpecError, match=f"symmetric=True.*{message}"):
        compile_roles(model | CLUSTERS | TWO_BY_TWO | {"L": 4}, "step")


def test_tuple_entries_may_be_permuted_with_the_students(write_model):
    bag = "def bag(x, y, mean, p, g):\n    g[0], g[1] = mean[0], mean[1] * (1 + (p.eta == 2))"
    model = (
        write_model("return x[0], x[1]", SYMMETRIC_ERROR + bag, "symmetric=True, bag=bag")
        | TWO_BY_TWO
        | {"L": 2}
    )
    assert compile_roles(model, "step", "bag").bag
    with pytest.raises(fastar.SpecError, match="`bag` changes when the students"):
        compile_roles(model | {"eta": 2}, "step", "bag")


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("f[0] = sgn(x[0] + p.bias[0])", "but `step`"),
        ("f[0] = sgn(y[0]); d.J[0, 0] = -x[0] * f[0]", r"the d\.J of `step`"),
    ],
)
def test_signs_must_hold_for_any_variables_and_for_d(write_model, body, message):
    model = write_model(body, "", "signs=True, variables={'bias': Variable(0.0)}")
    with pytest.raises(fastar.SpecError, match=f"signs=True.*{message} changes with the sizes"):
        compile_roles(model, "step")


STEP = """f[0] = p.rate[0] * abs(p.v[0]) * (1 + p.cluster) * y[0] * (p.position == 1)
d.rate[0] = x[0] ** 2 * (p.uniform[0] < p.rate[0])
d.v[0] = -p.v[0]
d.J[0, 0] = x[0] * y[0]"""
AVERAGES = """def averages(J, B, p, response, diffusion, d):
    gain = (0.5 if p.eta == 2 else p.rate[0]) * (p.v[0] if p.eta == 3 else abs(p.v[0]))
    gain *= 1 + (min(p.cluster, 1) if p.eta == 4 else p.cluster)
    response[0, 1] = gain / (1 if p.eta == 5 else p.L)
    diffusion[0, 0] = (gain * length(B[0])) ** 2 / p.L
    d.rate[0] = length(J[0]) ** 2 * p.rate[0] * (1.05 if p.eta == 6 else 1)
    d.v[0] = -p.v[0] * (p.eta != 7)
    d.J[0, 0] = (J[0] * B[0]).sum() * (p.eta != 8)
"""
FORMULAS = (
    "exact=Exact(averages), uniforms=1, variables={'rate': Variable(0.5), 'v': Variable(1.0, 'K')}"
)


def test_correct_formulas_with_variables_clusters_and_positions_are_accepted(write_model):
    assert compile_roles(
        write_model(STEP, AVERAGES, FORMULAS) | CLUSTERS | {"L": 3}, "averages"
    ).averages


@pytest.mark.parametrize(
    ("eta", "message"),
    [
        (2, r"rate = \[0\.\d+\]"),
        (3, r"v = \[-"),
        (4, r"p\.cluster = 2"),
        (5, "response"),
        (6, r"gives d\.rate\[0\]"),
        (7, r"gives d\.v\[0\]"),
        (8, r"gives d\.J\[0, 0\]"),
    ],
)
def test_incorrect_formulas_are_rejected(write_model, eta, message):
    with pytest.raises(fastar.SpecError, match=f"`averages` .*{message}"):
        compile_roles(
            write_model(STEP, AVERAGES, FORMULAS) | CLUSTERS | {"L": 3, "eta": eta}, "averages"
        )


def test_observable_mean_is_checked(write_model):
    definitions = "def spread(x, y, p):\n    return p.rate[0] * x[0] ** 2\n"
    definitions += "def mean(J, B, p):\n    return p.eta * p.rate[0] * length(J[0]) ** 2"
    rule = load_model_rule(
        write_model(HEBB, definitions, RATE + ", observables={'spread': Observable(spread, mean)}")
    )
    assert BoundRule(build_model(rule, {})).observables["spread"].get_function_table("eps_g").eps_g
    with pytest.raises(fastar.SpecError, match=r"the `mean` of `spread` is .* sampling `spread`"):
        BoundRule(build_model(rule, {"eta": 2})).observables["spread"].get_function_table("eps_g")


def test_rule_may_set_only_d_through_a_helper(write_model):
    definitions = "def shrink(changes, rate):\n    mixing = changes.J\n    mixing[0, 0] = -rate"
    model = write_model(
        "same = d\nshrink(same, p.rate[0])", definitions, RATE + ", eps_g=eps_g, signs=True"
    )
    assert run_theory(model, {}, [3]).Q.item() == pytest.approx(math.exp(-3), rel=1e-6)


def test_parameter_may_share_its_name_with_a_compiled_method(write_model):
    """Use a new process, since the outcome may depend on what Numba has compiled before."""
    parameters = "parameters={'begin': Parameter(2.0), 'average': Parameter(1.0), "
    options = "variables={'rates': Variable(0.5)}, signs=True"
    model = write_model(
        "d.rates[0] = -p.begin * p.average * p.rates[0]", "", options, parameters=parameters
    )
    code = "from tests.support import run_theory\n"
    code += f"print(run_theory({model}, {{}}, [1]).rates.item())"
    output = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT)
    assert float(output) == pytest.approx(0.5 * math.exp(-2), rel=1e-6)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("d.typo[0] = 1", "d has no 'typo': it holds rate, J"),
        ("if x[0] > 99: d.typo[0] = 1", "d has no 'typo'"),
        ("d.rate = 1", r"d\.rate\[0\] = …"),
        ("d.typo = 1", "d has no 'typo': it holds rate, J"),
        ("d.rate += x[0]", r"d\.rate\[0\] = …"),
        ("d[0] = 1", r"d\.rate\[0\] = …"),
        ("d = x[0]; f[0] = d", r"makes a new variable.*d\.NAME\[k\]"),
        ("p.rate[0] += 1", r"changes nothing that it reads.*d\.rate\[0\]"),
        ("f[0] = 1\nif x[0] > 99: p.rate[0] = 1", "changes nothing that it reads"),
        ("f[0] = p.rate * x[0]", r"as in p\.rate\[0\]"),
        ("d.rate[1] = 1", "IndexError"),
        ("f[0] = 1\nreturn (1, 2) if y[0] > 0 else (1, 2, 3)", "equally many numbers"),
        ("f[0] = 1\nif y[0] > 0: return 1, 2", "equally many numbers"),
        ("f[0] = 1\nif y[0] > 99: return 1, 2, 3\nreturn 1, 2", "equally many numbers"),
        ("d.rate[0] = 3 ** (p.L + 49)", "in Python but"),
        ("d.rate[0] = math.log(p.rate[0] - 0.5)", "ValueError"),
    ],
)
def test_misuse_of_variables_error_names_line_and_cause(write_model, body, message):
    with pytest.raises(fastar.SpecError, match=rf"rule\.py:\d: .*{message}"):
        compile_roles(write_model(body, "", RATE), "step")


def test_variable_need_not_be_valid_below_its_start(write_model):
    options = "variables={'age': Variable([1.0, 1.0], 'K')}"
    model = write_model("d.age[0] = 1 + math.sqrt(p.age[0] - 1)", "", options)
    assert compile_roles(model | {"K": 3}, "step").step
