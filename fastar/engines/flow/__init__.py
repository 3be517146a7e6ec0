"""The N → ∞ flow of the order parameters, exactly or by Monte Carlo."""

from fastar.engines.flow.problem import Theory
from fastar.engines.flow.rates import create_right_hand_side

__all__ = ["Theory", "create_right_hand_side"]
