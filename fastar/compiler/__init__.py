"""Validates a rule's Python functions, and compiles them into C functions for the engines.

Engines call these through pointers, so an engine compiles once for all rules, and a rule once for
all engines. `BoundRule` is the entry point. A *role* is the name of one of a rule's functions, such
as "step" or "eps_g"; `signatures` lists them.
"""

from fastar.compiler.bound_rule import BoundRule, pin_rules
from fastar.compiler.rule_identity import RuleIdentity, compute_rule_identity

__all__ = ["BoundRule", "RuleIdentity", "compute_rule_identity", "pin_rules"]
