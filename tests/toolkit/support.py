"""Helpers for the toolkit's tests."""

import numba


def compile_function(function):
    """Return a compiled wrapper of the routine `function`, callable from Python."""
    return numba.njit(lambda *arguments: function(*arguments))
