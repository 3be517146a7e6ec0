"""The SDE approximation at finite N: the flow plus noise. docs/diffusion.md derives it."""

from fastar.engines.diffusion.engine import DiffusionSimulation

__all__ = ["DiffusionSimulation"]
