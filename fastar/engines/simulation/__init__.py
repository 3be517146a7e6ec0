"""Simulation of learning at finite N, in weight space or in overlap space."""

from fastar.engines.simulation.problem import Simulation

__all__ = ["Simulation"]
