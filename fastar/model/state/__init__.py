"""The state of the students, and its representations in the engines and in results."""

from fastar.model.state.coordinates import Students
from fastar.model.state.start import Start, build_start
from fastar.model.state.state import State

__all__ = ["Start", "State", "Students", "build_start"]
