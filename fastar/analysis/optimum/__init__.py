"""Optimal constants and piecewise constant schedules, for any rule with a flow."""

from fastar.analysis.optimum.problem import Optimum

__all__ = ["Optimum"]
