"""Reserved names, and the check that a rule's own names do not collide with them."""

import keyword
from collections.abc import Collection

from fastar.errors import RuleError

# The fields of `p` besides L and the rule's own parameters and variables.
CONTEXT_NAMES = ("alpha", "Q", "R", "T", "normal", "uniform", "position", "cluster")

_MODEL_KEYS = {"rule", "K", "M", "L", "teachers", "R_B", "q", "construction", "sphere"}
_START_KEYS = {"Q0", "R0", "random"}
# The datasets and axes of all the groups of a result.
RESERVED_DATASET_NAMES = {
    *("alpha", "replica", "student", "student2", "teacher", "teacher2", "block", "input"),
    *("eps_g", "eps_g_err", "eps_test", "patterns", "status", "method", "message"),
    *("Q", "R", "rho", "T", "length", "R_J", "R_BJ", "J", "B", "Q_block", "R_block"),
    *("steps", "implicit_steps", "rejected", "guarded", "evaluations"),
    *("point", "mode", "eigenvalues_real", "eigenvalues_imag", "unstable", "count", "subspace"),
    *("d_length", "d_eps_g", "point_length", "point_eps_g", "point_unstable"),
    *("separatrix_length", "separatrix_eps_g", "vertex"),
    *("value", "lower", "upper", "below", "above"),
    *("at", "constant", "schedule", "minimise", "parameter", "piece"),
    *("curve", "curve_err", "constant_curve", "constant_curve_err"),
}


def get_index_axis_name(variable: str) -> str:
    """Return the name of the axis of a `variable` that is not indexed by student or teacher."""
    return f"{variable}_index"


def get_error_name(observable: str) -> str:
    """Return the name of the dataset that holds the error estimate of `observable`."""
    return f"{observable}_err"


def check_names(
    parameters: Collection[str], variables: Collection[str], observables: Collection[str]
) -> None:
    """Raise `RuleError` if a name is invalid, reserved, or declared in two of the groups."""
    reserved_in_p = dict.fromkeys(CONTEXT_NAMES, ": `p` already has that name")
    reserved_in_p |= dict.fromkeys(_MODEL_KEYS, ": [model] has that key")
    _check_group("a parameter", parameters, reserved_in_p)
    reserved_in_results = dict.fromkeys(
        (
            *RESERVED_DATASET_NAMES,
            *map(get_index_axis_name, variables),
            *map(get_error_name, observables),
        ),
        ": a result has a dataset or an axis of that name",
    )
    reserved_in_p |= dict.fromkeys(parameters, ": that is a parameter")
    _check_group(
        "a variable",
        variables,
        reserved_in_p | dict.fromkeys(_START_KEYS, ": [start] has that key") | reserved_in_results,
    )
    _check_group(
        "an observable",
        observables,
        reserved_in_results | dict.fromkeys(variables, ": that is a variable"),
    )


def _check_group(kind: str, names: Collection[str], reserved: dict[str, str]) -> None:
    """Check the `names` of one `kind` of declaration. `reserved` maps names to message suffixes."""
    for name in names:
        if not (isinstance(name, str) and name.isidentifier()):
            raise RuleError(f"the {kind.split()[1]} name {name!r} is not a Python name")
        if name in reserved or name[0] == "_" or keyword.iskeyword(name):
            raise RuleError(f"{kind} cannot be called {name!r}{reserved.get(name, '')}")
