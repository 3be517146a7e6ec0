"""Exact, sampled and held-out errors of given students, shared by all engines."""
