"""Helpers that write, load and compile rule files."""

import textwrap

from fastar.compiler import BoundRule
from fastar.model import build_model
from fastar.rules.loading import load_rule
from tests.support import ROOT, run_simulation

# The body of `step` starts on line 6.
TEMPLATE = """import math
import numpy as np
from fastar import Exact, KnownTerm, Parameter, Rule
from fastar.toolkit import angle, length, normal_cdf, normal_pdf, sgn
def step(x, y, p, f):
{body}
def error(x, y, p):
    return 1.0 * (sgn(x[0]) != sgn(y[0]))
def eps_g(J, B, p):
    return angle(J[0], B[0]) / math.pi
{definitions}
mine = Rule(step, error=error, parameters={{"eta": Parameter(1.0, above=0)}}, {options})
"""
HEBB = "f[0] = p.eta * sgn(y[0])"
OVERLAPS = {"method": "overlaps", "N": 30, "replicas": 3}
TWO_BY_TWO = {"K": 2, "M": 2}
SYMMETRIC_ERROR = "def error(x, y, p):\n    return (x.sum() - y.sum()) ** 2\n"


def format_rule_source(body=HEBB, definitions="", options="eps_g=eps_g"):
    """Return a file that defines the rule `mine`.

    `body` is that of `step`, `definitions` follow the default functions, and `options` are further
    arguments of `Rule`.
    """
    return TEMPLATE.format(
        body=textwrap.indent(body, "    "), definitions=definitions, options=options
    )


def write_rule(directory, *args, name="rule.py", **kwargs):
    """Write `format_rule_source` of the arguments to `directory`, and return its `[model]`."""
    directory.mkdir(exist_ok=True)
    (directory / name).write_text(format_rule_source(*args, **kwargs))
    return {"rule": f"{directory / name}:mine"}


def load_model_rule(model):
    """Return the rule that the table `model` names."""
    return load_rule(model["rule"], ROOT)


def compile_roles(model, *roles):
    """Compile and validate the functions `roles` of `model`, and return their table."""
    keys = {key: value for key, value in model.items() if key != "rule"}
    return BoundRule(build_model(load_model_rule(model), keys)).get_function_table(*roles)


def simulate_final_Q(model):
    """Return the final Q of a short simulation of `model`."""
    return run_simulation(model, {}, [2], **OVERLAPS).Q.values
