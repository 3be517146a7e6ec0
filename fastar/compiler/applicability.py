"""Decides whether a rule's formulas, or the sums over sign vectors that replace them, apply.

A formula sees one cluster at a time, and of that cluster only the covariance of the fields.
"""

import math
from functools import lru_cache

import numpy as np

from fastar.compiler.dependencies import DependencyGraph
from fastar.compiler.signatures import AVERAGED_ROLES, SIGNATURES, get_rule_functions
from fastar.model.model import Model
from fastar.rules.contract import Rule

MAX_SIGN_FIELDS = 7  # the largest K + M; eight fields would need the mean of a product of 8 signs


def has_bags(model: Model) -> bool:
    """Return whether a pattern's step in `model` depends on other patterns."""
    return model.L > 1 and model.rule.bag is not None


@lru_cache(maxsize=64)
def lacks_d_averages(rule: Rule) -> bool:
    """Return whether a function of `rule` takes `d`, but no `averages` computes the mean of `d`."""
    roles_with_d = [
        role
        for role, function in get_rule_functions(rule).items()
        if "d" in SIGNATURES[role].get_arguments(function)
    ]
    return bool(roles_with_d) and "averages" not in roles_with_d


def get_unsupported_data_reason(
    model: Model, formula: str, use_sign_sums: bool = False
) -> str | None:
    """Return why the `[data]` of `model` makes the role `formula` invalid, or None.

    With `use_sign_sums`, the question concerns the sum over sign vectors that replaces the formula.
    """
    if model.data.is_standard_normal:
        return None
    return _find_unsupported_data_reason(model, formula, use_sign_sums)


@lru_cache(maxsize=64)
def _find_unsupported_data_reason(model: Model, formula: str, use_sign_sums: bool) -> str | None:
    data, rule, functions = model.data, model.rule, get_rule_functions(model.rule)
    if not data.is_centred:
        return "formulas hold only where `data.means` are all 0"
    reads = DependencyGraph([functions.get(role) for role in AVERAGED_ROLES[formula]]).attributes
    if not (use_sign_sums or data.is_isotropic) and (overlaps := sorted(reads & {"Q", "R", "T"})):
        return (
            f"the rule reads p.{overlaps[0]}, which its formulas would take from the covariance of "
            "the fields, and [data] changes that"
        )
    if formula == "averages" and has_bags(model) and data.cluster_count > 1:
        ignores_scale = rule.signs and "cluster" not in reads
        if not (ignores_scale and _has_proportional_clusters(model)):
            return "a bag mixes the clusters, but formulas take one at a time"
    return None


def _has_proportional_clusters(model: Model) -> bool:
    """Return whether the covariances of the clusters of `model` differ only by a scalar factor."""
    variances = np.column_stack(
        [model.data.variances, np.full(model.data.cluster_count, model.data.spikes.max())]
    )
    totals = variances.sum(axis=1, keepdims=True)
    return bool(
        totals.all()
        and np.allclose(variances / totals, variances[0] / totals[0], rtol=1e-14, atol=0)
    )


def is_eps_g_sign_sum(model: Model) -> bool:
    """Return whether the ε_g of `model` is computed as a sum over sign vectors.

    A valid `eps_g` of the rule takes precedence, since it is cheaper.
    """
    rule = model.rule
    if not rule.signs or model.K + model.M > MAX_SIGN_FIELDS:
        return False
    has_own_formula = rule.eps_g is not None and not get_unsupported_data_reason(model, "eps_g")
    return not (has_own_formula or get_unsupported_data_reason(model, "eps_g", use_sign_sums=True))


def estimate_orthant_seconds(field_count: int) -> float:
    """Return the time to compute the probabilities of all sign vectors of `field_count` fields."""
    return (
        2e-7
        + 1e-8 * 2**field_count
        + 5e-7 * math.comb(field_count, 4)
        + 1.5e-4 * math.comb(field_count, 6)
    )
