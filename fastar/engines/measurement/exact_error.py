"""Generalisation error without sampling, from the rule's `eps_g` formula or a sum over signs."""

import math

import numpy as np

from fastar.compiler import BoundRule
from fastar.compiler.applicability import (
    estimate_orthant_seconds,
    get_unsupported_data_reason,
    is_eps_g_sign_sum,
)
from fastar.compiler.kernel_interface import RuleFunctionTable, evaluate_formula
from fastar.engines.field_distribution import (
    FieldDistributions,
    create_distributions,
    get_distribution,
    update_distributions,
)
from fastar.model import Model
from fastar.model.state.coordinates import Students, count_coordinates, select_students
from fastar.numerics.arrays import Floats
from fastar.numerics.jit.compilation import inline, kernel, routine


def has_exact_error(model: Model) -> bool:
    """Return whether ε_g of `model` can be computed without sampling."""
    has_formula = model.rule.eps_g is not None and not get_unsupported_data_reason(model, "eps_g")
    return has_formula or is_eps_g_sign_sum(model)


def estimate_exact_error_seconds(model: Model) -> float:
    """Return the estimated time to compute the exact ε_g of one state of `model`."""
    if is_eps_g_sign_sum(model):
        return model.data.cluster_count * estimate_orthant_seconds(model.K + model.M)
    return 5e-8 * model.data.cluster_count * count_coordinates(model) ** 2


@inline
def has_error_function(rule: RuleFunctionTable) -> bool:
    """Return whether `rule` has an exact ε_g, as `has_exact_error` does outside compiled code.

    The table `rule` must have been requested with the role "eps_g".
    """
    return rule.eps_g != 0


@routine
def compute_exact_error(
    rule: RuleFunctionTable, distributions: FieldDistributions, students: Students, alpha: float
) -> float:
    """Return ε_g of `students` at `alpha`.

    Overwrite `distributions`, which must have been created for the true teachers.
    """
    update_distributions(rule, distributions, students, alpha)
    return average_cluster_errors(rule, distributions)


@routine
def average_cluster_errors(rule: RuleFunctionTable, distributions: FieldDistributions) -> float:
    """Return the weighted mean of ε_g over the clusters of `distributions`."""
    no_output, total = distributions.weights[:0], 0.0  # this formula has no output argument
    for cluster, weight in enumerate(distributions.weights):
        if weight:
            total += weight * evaluate_formula(
                rule.eps_g, rule, get_distribution(distributions, cluster), no_output
            )
    return total


@kernel
def _fill_exact_errors(
    rule: RuleFunctionTable,
    distributions: FieldDistributions,
    students: Students,
    alpha: Floats,
    out: Floats,
) -> None:
    for i in range(len(out)):
        is_missing = math.isnan(students.J[i, 0, 0, 0])  # the run ended before this state
        out[i] = (
            math.nan
            if is_missing
            else compute_exact_error(rule, distributions, select_students(students, i), alpha[i])
        )


def compute_exact_errors(bound: BoundRule, students: Students, alpha: Floats) -> Floats:
    """Return the exact ε_g of each state in `students`, or NaN for a missing state.

    `students` may have any shape, against which `alpha` broadcasts.
    """
    model, rule = bound.model, bound.get_function_table("eps_g")
    out, alphas = np.empty(students.shape), np.full(students.shape, alpha, float).reshape(-1)
    distributions = create_distributions(model, rule, model.teachers.true_vectors)
    _fill_exact_errors(rule, distributions, students.flatten(), alphas, out.reshape(-1))
    return out
