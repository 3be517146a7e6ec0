"""The signature of each role of a rule, and the shape for which its functions are compiled."""

from collections import namedtuple
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any, NamedTuple

from fastar.compiler.adapters import read_signature
from fastar.compiler.parameter_values import ArrayDeclaration, ValueLayout
from fastar.compiler.tiles import TileRows
from fastar.numerics.jit.introspection import get_python_function
from fastar.numerics.jit.vector import LANES
from fastar.rules.contract import Rule
from fastar.rules.names import CONTEXT_NAMES


class RoleSignature(NamedTuple):
    """How the function of one role is called."""

    arguments: tuple[str, ...]
    returns_value: bool = False
    output_rows: str = ""  # the field of `TileRows` that receives the argument `steps`
    readable_names: tuple[str, ...] = ("alpha", "cluster")  # the context that `p` may hold
    may_take_d: bool = False  # as an optional last argument

    def get_arguments(self, function: Callable[..., Any]) -> tuple[str, ...]:
        """Return the names of the arguments that `function` receives, with "d" if it takes it."""
        takes_d = self.may_take_d and _has_d_parameter(function, len(self.arguments))
        return (*self.arguments, "d") if takes_d else self.arguments

    @property
    def is_tiled(self) -> bool:
        """Whether the role is a function of one pattern, as opposed to a formula of J and B."""
        return "x" in self.arguments


@lru_cache(maxsize=256)
def _has_d_parameter(function: Callable[..., Any], index: int) -> bool:
    """Return whether the parameter of `function` at `index` receives `d`.

    It does if it is positional, and either has no default or is declared as `d=None`.
    """
    try:
        parameters = list(read_signature(get_python_function(function)).parameters.values())
    except ValueError:  # a partial with wrong arguments, which its first call reports
        return False
    return any(
        parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
        and (
            parameter.default is parameter.empty
            or (parameter.name == "d" and parameter.default is None)
        )
        for parameter in parameters[index : index + 1]
    )


_STATE_NAMES = ("alpha", "cluster", "Q", "R", "T")

SIGNATURES = {
    "step": RoleSignature(
        ("x", "y", "p", "steps"),
        returns_value=True,
        output_rows="f",
        readable_names=CONTEXT_NAMES,
        may_take_d=True,
    ),
    "bag": RoleSignature(
        ("x", "y", "mean", "p", "steps"),
        output_rows="g",
        readable_names=CONTEXT_NAMES,
        may_take_d=True,
    ),
    "known": RoleSignature(
        ("x", "y", "p", "steps"), output_rows="known", readable_names=CONTEXT_NAMES
    ),
    "error": RoleSignature(("x", "y", "p"), returns_value=True, readable_names=_STATE_NAMES),
    "eps_g": RoleSignature(("J", "B", "p"), returns_value=True),
    "response": RoleSignature(("J", "B", "p", "response")),
    "averages": RoleSignature(("J", "B", "p", "response", "diffusion"), may_take_d=True),
}

# For each formula, the per-pattern functions whose mean it computes.
AVERAGED_ROLES = {"eps_g": ("error",), "response": ("known",), "averages": ("step", "bag")}


def get_rule_functions(rule: Rule) -> dict[str, Callable[..., Any]]:
    """Return the functions that `rule` defines, by role."""
    functions: dict[str, Any] = {
        "step": rule.step,
        "bag": rule.bag,
        "known": rule.known and rule.known.term,
        "error": rule.error,
        "eps_g": rule.eps_g,
        "response": rule.known and rule.known.response,
        "averages": rule.exact and rule.exact.averages,
    }
    return {role: function for role, function in functions.items() if function is not None}


UnitCounts = tuple[int, int, int]  # K, M and the number of tracked teachers


class RuleShape(NamedTuple):
    """The properties of a model that are compile-time constants of the rule's wrappers."""

    layout: ValueLayout
    variables: tuple[ArrayDeclaration, ...]
    reads: tuple[str, ...]  # those of `CONTEXT_NAMES` that occur as attributes in the rule's code
    sets_dJ: bool
    tuple_length: int  # the length of the tuple that `step` returns, or 0 if that is a number
    sizes: UnitCounts
    rows: TileRows
    width: int = LANES  # the number of lanes in a tile

    def get_p_class(self, signature: RoleSignature) -> Any:
        """Return the named tuple class of `p` for a function with `signature`.

        Of the context it holds only `reads`, since engines write no more than that.
        """
        context_names = [name for name in self.reads if name in signature.readable_names]
        variables = (name for name, _ in self.variables)
        # `error_messages` matches the class names "Parameters" and "Changes".
        return _make_named_tuple_class(
            "Parameters", (*self.layout.names, *variables, *context_names)
        )

    @property
    def d_class(self) -> Any:
        """The named tuple class of `d`."""
        return _make_named_tuple_class(
            "Changes", (*(name for name, _ in self.variables), *["J"] * self.sets_dJ)
        )


@cache
def _make_named_tuple_class(name: str, fields: tuple[str, ...]) -> Any:
    return namedtuple(name, fields)
