"""Simulations and order-parameter flows for the statistical mechanics of on-line learning."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fastar.errors import FastarError, RuleError, SpecError
from fastar.version import __version__

if TYPE_CHECKING:
    from fastar.api import flow, run
    from fastar.rules.contract import Exact, KnownTerm, Observable, Parameter, Rule, Variable
    from fastar.runner.storage import load

# The module of each lazily imported name, so that `fastar --help` and `fastar.load` need no Numba.
_LAZY_MODULES = {
    "flow": "api",
    "run": "api",
    "load": "runner.storage",
    **dict.fromkeys(
        ("Exact", "KnownTerm", "Observable", "Parameter", "Rule", "Variable"), "rules.contract"
    ),
}

__all__ = [
    "Exact",
    "FastarError",
    "KnownTerm",
    "Observable",
    "Parameter",
    "Rule",
    "RuleError",
    "SpecError",
    "Variable",
    "__version__",
    "flow",
    "load",
    "run",
]


def __getattr__(name: str) -> Any:
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module 'fastar' has no attribute {name!r}")
    return getattr(import_module(f"fastar.{_LAZY_MODULES[name]}"), name)
