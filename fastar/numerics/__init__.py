"""Numerical tools that know no model: compilation, random numbers and the ODE solver."""
