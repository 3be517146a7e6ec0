"""Validation of what a rule declares: its symmetry and its formulas."""

import pytest

import fastar
from fastar.compiler import BoundRule, pin_rules
from fastar.compiler.validation.formulas import FormulaCheck
from fastar.compiler.validation.invariance import SignCheck
from fastar.compiler.validation.symmetry import SymmetryCheck
from fastar.model import build_model
from tests.rules.support import HEBB, SYMMETRIC_ERROR, TWO_BY_TWO, compile_roles, load_model_rule
from tests.support import AR, ENSEMBLE, SGD

STEP_PLUS_K_TIMES = "for k in range(len(x)):\n    f[k] = y.sum() - x[k] + k * "
EXACT = "eps_g=eps_g, exact=Exact(averages)"
RESPONSE = "p.eta * math.sqrt(2 / math.pi) / length(B[0])"


def format_averages(response=RESPONSE, diffusion="p.eta**2"):
    return f"""def averages(J, B, p, response, diffusion):
    response[0, 1], diffusion[0, 0] = {response}, {diffusion}\n"""


def prepare_sweep(model, etas, *roles):
    """Compile and validate `roles` at each of `etas`, as a run does."""
    rule, keys = (
        load_model_rule(model),
        {key: value for key, value in model.items() if key != "rule"},
    )
    with pin_rules([rule]):
        for eta in etas:
            bound = BoundRule(build_model(rule, keys | {"eta": eta}))
            bound.prepare_once(roles, lambda bound=bound: bound.get_function_table(*roles))


def test_symmetry_is_checked_at_every_point_of_a_sweep(write_model):
    model = (
        write_model(STEP_PLUS_K_TIMES + "(p.eta == 30)", SYMMETRIC_ERROR, "symmetric=True")
        | TWO_BY_TWO
    )
    spec = {"model": model, "alpha": {"at": [1]}, "theory": {"samples": 1e4}}
    with pytest.raises(fastar.SpecError, match=r"symmetric=True.*students.*eta = 30"):
        fastar.run(spec | {"sweep": {"model.eta": list(range(1, 40))}})


def test_formulas_are_checked_at_every_value_of_a_threshold_search(write_model):
    model = write_model(
        HEBB, format_averages(diffusion="p.eta**2 * (1 + (0.1 < p.eta < 9))"), EXACT
    )
    table = {"parameter": "eta", "between": [0.01, 10], "kind": "error", "alpha": 1, "eps_g": 0.4}
    with pytest.warns(RuntimeWarning, match=r"`averages` gives diffusion\[0, 0\]"):
        result = fastar.run({"model": model, "threshold": table})
    assert result["threshold"]["status"] == "failed"


@pytest.mark.parametrize(
    ("body", "definitions", "role"),
    [
        (STEP_PLUS_K_TIMES + "(50 < p.alpha < 51)", SYMMETRIC_ERROR, "step"),
        (STEP_PLUS_K_TIMES + "(p.Q[0, 0] + p.Q[1, 1] > 1e4)", SYMMETRIC_ERROR, "step"),
        (STEP_PLUS_K_TIMES + "0\nf[:] *= 1e-20 * p.T[0, 0]", SYMMETRIC_ERROR, "step"),
        (STEP_PLUS_K_TIMES + "0", "", "error"),
        (
            STEP_PLUS_K_TIMES + "0\nreturn x.sum()",
            SYMMETRIC_ERROR + "def bag(x, y, mean, p, g):\n    g[0] = mean > 3",
            "bag",
        ),
    ],
    ids=["time", "state", "T", "error", "bag"],
)
def test_symmetry_violated_in_any_region_is_rejected(write_model, body, definitions, role):
    model = write_model(body, definitions, "symmetric=True" + ", bag=bag" * (role == "bag"))
    with pytest.raises(fastar.SpecError, match=f"symmetric=True`, but `{role}` changes"):
        compile_roles(model | TWO_BY_TWO | {"T": [[1, 0], [0, 2]]}, "step", "bag")


# For short students all entries of the matrix are near 1, so it is nearly singular.
ILL_CONDITIONED = """matrix = np.sqrt(1 + p.Q * p.Q / p.Q.sum())
f[:] = np.linalg.solve(matrix + 1e-10 * np.eye(len(x)), x)
"""
SINGLE_PRECISION = """total = np.float32(0)
for field in x:
    total += np.float32(field)
f[:] = total - x
"""


@pytest.mark.parametrize("body", [ILL_CONDITIONED, SINGLE_PRECISION], ids=["solve", "float32"])
def test_symmetry_tolerance_follows_the_roundoff_of_the_rule(write_model, body):
    sizes = {"K": 3, "M": 2}
    assert compile_roles(write_model(body, SYMMETRIC_ERROR, "symmetric=True") | sizes, "step").step
    with pytest.raises(fastar.SpecError, match="when the students are renumbered"):
        compile_roles(
            write_model(body + "f[0] *= 1.0001", SYMMETRIC_ERROR, "symmetric=True") | sizes, "step"
        )


def test_symmetry_error_names_the_state_and_the_discrepancy(write_model):
    message = r"renumbered, by -?1e-06 from \S+, at x = \[.*y = \[.*Q = \[\[.*R = \[\["
    with pytest.raises(fastar.SpecError, match=message) as caught:
        compile_roles(
            write_model(STEP_PLUS_K_TIMES + "1e-6", SYMMETRIC_ERROR, "symmetric=True") | TWO_BY_TWO,
            "step",
        )
    assert "\n" not in str(caught.value)


def test_symmetric_rule_may_read_every_overlap(write_model):
    body = """for k in range(len(x)):
    for m in range(len(y)):
        f[k] += p.R[k, m] * y[m] / p.T[m, m] - p.Q[k].sum() * x[k] / (1 + p.alpha)"""
    model = write_model(body, SYMMETRIC_ERROR, "symmetric=True") | {"K": 3, "M": 3}
    assert compile_roles(model | {"T": [[1, 0.2, 0], [0.2, 2, 0], [0, 0, 3]]}, "step").step


@pytest.mark.parametrize(
    ("definitions", "role", "keys"),
    [
        (format_averages() + "def eps_g(J, B, p):\n    return angle(J[0], B[0])", "eps_g", {}),
        (
            format_averages() + "def eps_g(J, B, p):\n    return angle(J[0], B[0]) / 3.1",
            "eps_g",
            {},
        ),
        (format_averages(response="p.eta * math.sqrt(2 / math.pi)"), "averages", {"T": 1.2}),
        (format_averages(diffusion="p.eta"), "averages", {"eta": 1.02}),
        (format_averages(diffusion="p.eta**2 * length(J[0])"), "averages", {}),
        (format_averages(diffusion="p.eta**2 * (p.alpha < 1000)"), "averages", {}),
    ],
    ids=["no pi", "1 per cent", "T", "eta", "Q", "time"],
)
def test_incorrect_formula_is_rejected(write_model, definitions, role, keys):
    with pytest.raises(fastar.SpecError, match=rf"rule\.py:1\d: `{role}` gives .* but sampling"):
        compile_roles(write_model(HEBB, definitions, EXACT) | keys, "averages", "eps_g")


def test_averages_that_omit_the_bag_step_are_rejected(write_model):
    definitions = format_averages() + "def bag(x, y, mean, p, g):\n    g[0] = -mean * sgn(x[0])"
    model = write_model(HEBB + "\nreturn error(x, y, p)", definitions, EXACT + ", bag=bag") | {
        "L": 50
    }
    with pytest.raises(fastar.SpecError, match="but sampling `step` and `bag` gives"):
        compile_roles(model, "averages")


def test_incorrect_known_response_is_rejected(write_model):
    definitions = f"def response(J, B, p, out):\n    out[0, 0] = {RESPONSE}"
    model = write_model(HEBB, definitions, "eps_g=eps_g, known=KnownTerm(step, response)")
    with pytest.raises(fastar.SpecError, match=r"`response` gives .* but sampling `known`"):
        fastar.flow({"model": model})(Q=1.0, R=0.5)


def test_formulas_are_checked_at_every_point_of_a_sweep(write_model):
    model = write_model(
        HEBB, format_averages(response=f"{RESPONSE} * (1 + 0.2 * (p.eta == 30))"), EXACT
    )
    with pytest.raises(fastar.SpecError, match="with eta = 30"):
        prepare_sweep(model, range(1, 40), "averages")


def test_unsupported_formulas_are_not_checked(write_model):
    options = "eps_g=eps_g, exact=Exact(averages, obstacle=lambda model: 'unknown')"
    flow = fastar.flow({"model": write_model(HEBB, format_averages("9.0"), options)})
    assert flow(Q=1.0, R=0.5)[1] == pytest.approx(0.798, abs=4.5 * 0.6e-3)


@pytest.mark.parametrize("common", [0, 1])
def test_correct_formulas_of_rare_events_are_accepted(write_model, common):
    """Beyond y = η the rule takes a step so large that it adds 1 to the diffusion."""
    body = f"f[0] = {common} * sgn(y[0]) + (y[0] > p.eta) / math.sqrt(normal_cdf(-p.eta))"
    rare = "math.sqrt(normal_cdf(-p.eta))"
    definitions = format_averages(
        f"{common} * math.sqrt(2 / math.pi) + normal_pdf(p.eta) / {rare}",
        f"{common} * (1 + 2 * {rare}) + 1",
    )
    model = write_model(body, definitions, EXACT)
    prepare_sweep(model, [1, 2, 3, 4, 5, 6, 8, 12] + [1.5 + i / 2 for i in range(10)], "averages")
    assert compile_roles(model | {"eta": 5.5}, "averages").averages


@pytest.mark.parametrize(
    "model",
    [
        AR,
        AR | {"K": 3, "T": [[1, 0.5], [0.5, 4]], "student_scale": 0.3},
        AR | {"K": 1, "M": 1, "L": 10, "signal": "average"},
        AR | {"K": 1, "M": 1, "signal": "any-error", "T": 9.0},
        ENSEMBLE,
        ENSEMBLE | {"margin": "normalized", "q": 0.6},
        SGD | {"noise": 0.3, "T": 2.0},
        SGD | {"activation": "linear"},
        SGD | {"activation": "relu"},
        *(
            SGD | {"K": 3, "activation": unit, "eta2": 0.3, "v_teacher": [2, -0.5], "noise": 0.2}
            for unit in ("erf", "relu", "linear", "square", "tanh")
        ),
    ],
)
def test_built_in_rules_pass_the_checks_that_runs_skip(model):
    keys = {key: value for key, value in model.items() if key != "rule"}
    rule = load_model_rule(model)
    instance = BoundRule(build_model(rule, keys))._instance
    has_averages = not rule.exact.obstacle(instance.model.settings)
    for formula in instance.select_defined_roles(
        ("eps_g", "response", *["averages"] * has_averages)
    ):
        FormulaCheck(instance, formula, is_thorough=True).run(instance)
    for roles in (
        (instance.select_defined_roles(("step", "bag")), ("error",)) if rule.symmetric else ()
    ):
        SymmetryCheck(instance, roles, 32, is_thorough=True).run(instance)
    for roles in (instance.select_defined_roles(("step", "bag")), ("error",)) if rule.signs else ():
        SignCheck(instance, roles, 32, is_thorough=True).run(instance)
