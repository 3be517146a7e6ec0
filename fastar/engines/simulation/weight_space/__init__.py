"""Simulation in weight space: the learning algorithm applied directly to N-vectors."""

from fastar.engines.simulation.weight_space.engine import WeightSpace

__all__ = ["WeightSpace"]
