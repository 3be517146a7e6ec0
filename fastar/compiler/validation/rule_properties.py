"""Finds properties of a rule by running it as plain Python, before it is compiled."""

from contextlib import suppress

import numpy as np

from fastar.compiler.bag_sums import BagSumCost, estimate_sum_cost, select_largest_cost
from fastar.compiler.validation.inputs import draw_students, make_typical_students
from fastar.compiler.validation.reference_evaluator import ReferenceEvaluator
from fastar.compiler.validation.rule_instance import RuleInstance
from fastar.errors import RuleError
from fastar.model.state import Students

_ALPHAS = (0.73, 4.1e2, 5.9e6)  # at which `count_bag_sums` evaluates a rule that reads α
# The states of `find_updated_variables`, as arguments of `draw_students`.
_LENGTHS, _ALIGNMENTS = np.array([1.0, 0.1, 10.0]), np.array([1.0, 0.0, 3.0])
_MIN_PATTERN_COUNT = 16


def count_bag_sums(
    instance: RuleInstance, state: tuple[Students, float] | None = None
) -> BagSumCost:
    """Return the number and cost of the distinct sums in a bag, for a rule with `signs=True`.

    `state` holds the students and α. Without it, return the maximum over a few generic states.
    """
    model, costs = instance.model, []
    if model.rule.bag is None or model.L == 1:
        return BagSumCost(1, 0.0)
    for students, alpha in [state] if state else _make_generic_states(instance):
        evaluator = ReferenceEvaluator(instance, students, alpha, 2 ** (model.K + model.M))
        results = evaluator.evaluate_on_signs()
        # A result that is not finite is a rule error, which the run reports.
        costs.append(estimate_sum_cost(model.L - 1, frozenset(np.nan_to_num(results).tolist())))
    return select_largest_cost(costs)


def _make_generic_states(instance: RuleInstance) -> list[tuple[Students, float]]:
    alphas = _ALPHAS if "alpha" in instance.shape.reads else _ALPHAS[:1]
    J, variables = make_typical_students(instance.model)
    perturbed = variables * np.random.default_rng(0).uniform(0.9, 1, len(variables))
    return [(Students(J, perturbed), alpha) for alpha in alphas]


def find_updated_variables(instance: RuleInstance) -> np.ndarray:
    """Return a mask of the variables' entries that get a nonzero step on any test pattern."""
    model, is_updated = instance.model, np.zeros(instance.model.variable_count, bool)
    pattern_count = max(
        _MIN_PATTERN_COUNT, 4 * model.data.cluster_count, min(model.L, 8 * _MIN_PATTERN_COUNT)
    )
    states = draw_students(model, _LENGTHS, _ALIGNMENTS, np.random.default_rng(0))
    for i in range(len(_LENGTHS)):
        if not is_updated.all():
            with suppress(RuleError):  # the run reports the error if it occurs there
                evaluator = ReferenceEvaluator(instance, states.select(i), 0.0, pattern_count)
                is_updated |= evaluator.compute_variable_steps().any(axis=1)
    return is_updated
