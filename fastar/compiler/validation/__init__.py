"""Checks a rule's functions, and its claims: formulas, `symmetric=True` and `signs=True`.

No code here affects a numerical result, so an edit does not invalidate the compile cache.
"""

from fastar.compiler.validation.reference_evaluator import check_near_state
from fastar.compiler.validation.rule_instance import RuleInstance
from fastar.compiler.validation.rule_properties import count_bag_sums, find_updated_variables
from fastar.compiler.validation.validator import RuleValidator

__all__ = [
    "RuleInstance",
    "RuleValidator",
    "check_near_state",
    "count_bag_sums",
    "find_updated_variables",
]
