"""The declarations that make up a learning rule, for built-in rules and user rules alike."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from numbers import Integral, Real
from types import FunctionType
from typing import Any, Literal, NamedTuple

from fastar.errors import RuleError
from fastar.rules.names import check_names
from fastar.rules.sources import record_source

Function = Callable[..., Any]

# The type of `p`: a named tuple of the rule's parameters and variables, L and `CONTEXT_NAMES`.
Parameters = Any
# The type of `d`: a named tuple with an array of increments for each variable, and one for J.
Increments = Any

# An array length. With "K" or "M", entry i belongs to student or teacher i and is permuted with it.
Size = int | Literal["K", "M"]
MAX_SIZE = 4096


def resolve_size(size: Size, K: Any, M: Any) -> Any:
    """Return `K` if `size` is "K", `M` if it is "M", and otherwise `size` itself."""
    return {"K": K, "M": M}[size] if isinstance(size, str) else size


def _require_size(name: str, size: object, minimum: int, maximum: float = MAX_SIZE) -> None:
    """Raise `RuleError` unless `size` is "K", "M" or an integer from `minimum` to `maximum`."""
    is_count = isinstance(size, Integral) and minimum <= int(size) <= maximum
    if not (is_count or (isinstance(size, str) and size in ("K", "M"))):
        bounds = f"from {minimum} to {maximum}" if maximum < math.inf else f"of at least {minimum}"
        raise RuleError(f"`{name}` must be 'K', 'M' or a count {bounds}, not {size!r}")


@dataclass(frozen=True)
class Parameter:
    """A key of `[model]`: a number within bounds, or one of the strings in `choices`.

    The key is required if `default` is None. A callable `default` receives the model's other keys.
    A rule reads a number as a float, and a string as its index in `choices`. With `size`, the key
    is a list, or one number for all entries, and a rule reads an array.
    """

    default: float | str | Sequence[float] | Callable[[Mapping[str, Any]], Any] | None = None
    _: KW_ONLY
    at_least: float | None = None
    above: float | None = None
    at_most: float | None = None
    below: float | None = None
    integer: bool = False
    infinite: bool = False  # whether inf is allowed
    choices: tuple[str, ...] = ()
    size: Size | None = None

    def __post_init__(self) -> None:
        if self.size is not None:
            _require_size("size", self.size, 1)
            if self.choices or self.integer:
                raise RuleError(
                    "a parameter with a `size` holds real numbers, not choices or counts"
                )


@dataclass(frozen=True)
class Variable:
    """An array that is learned with the weights. Each pattern adds `d.NAME` / N to `p.NAME`."""

    start: float | Sequence[float]
    size: Size = 1

    def __post_init__(self) -> None:
        _require_size("size", self.size, 1)
        start: Any = self.start
        numbers = list(start) if hasattr(start, "__len__") else [start]
        if not all(isinstance(number, Real) and math.isfinite(number) for number in numbers):
            raise RuleError(
                f"a variable starts at a finite number or a list of them, not {start!r}"
            )


@dataclass(frozen=True)
class Observable:
    """A quantity whose mean over patterns is recorded.

    `function` has the signature of a rule's `error`, and the optional `mean` that of its `eps_g`.
    """

    function: Function
    mean: Function | None = None

    def __post_init__(self) -> None:
        _require_functions(function=self.function, **({"mean": self.mean} if self.mean else {}))


def as_observable(declaration: Function | Observable) -> Observable:
    """Return `declaration`, wrapped in an `Observable` if it is a bare function."""
    return declaration if isinstance(declaration, Observable) else Observable(declaration)


@dataclass(frozen=True)
class KnownTerm:
    """A term of the step with a known mean. The Monte Carlo flow samples only the remainder."""

    term: Function  # term(x, y, p, c) sets c[k]
    response: Function  # response(J, B, p, out) sets out[k, i] = ⟨∂c_k/∂h_i⟩, with h = (x, y)

    def __post_init__(self) -> None:
        _require_functions(term=self.term, response=self.response)


def _require_functions(**functions: object) -> None:
    """Raise `RuleError` unless all `functions` are Python functions.

    Also record their source, since their files may be edited before the rule is run.
    """
    for name, function in functions.items():
        while isinstance(function, partial):
            function = function.func
        if not isinstance(definition := getattr(function, "py_func", function), FunctionType):
            type_name = type(function).__name__
            raise RuleError(f"`{name}` must be a function made by def or lambda, not a {type_name}")
        record_source(definition)


def _report_no_obstacle(model: Mapping[str, Any]) -> str | None:
    return None


def _estimate_default_seconds(model: Mapping[str, Any]) -> float:
    return 1e-6


@dataclass(frozen=True)
class Exact:
    """The averages of F = f + g in closed form, which give a rule the exact flow.

    `averages(J, B, p, response, diffusion)` sets response[k, i] = ⟨∂F_k/∂h_i⟩, with h = (x, y),
    and diffusion[k, j] = ⟨F_k F_j⟩. The rows of J and B are short vectors whose dot products are
    the fields' covariance. With a last argument `d`, it also sets the mean of the rule's `d`.
    """

    averages: Function
    _: KW_ONLY
    # Maps the keys of `[model]` to the reason why `averages` does not apply, or to None if it does.
    obstacle: Callable[[Mapping[str, Any]], str | None] = _report_no_obstacle
    # Maps the same keys to the approximate time of one call, which `method = "auto"` compares.
    seconds: Callable[[Mapping[str, Any]], float] = _estimate_default_seconds
    # The smallest squared angle that `averages` resolves, or a function of the same keys that
    # returns it. It may be 0 for formulas that never subtract cosines.
    resolution: float | Callable[[Mapping[str, Any]], float] = 1e-15

    def __post_init__(self) -> None:
        _require_functions(averages=self.averages)


class SignsClaim(NamedTuple):
    """The form of `signs=True` that built-in rules use: it applies to these functions only.

    A copy of the rule in which one of them is replaced gets `signs=False`.
    """

    step: Function
    bag: Function | None
    error: Function


@dataclass(frozen=True, eq=False)
class Rule:
    """A learning rule: scalar functions that turn local fields into step sizes.

    step(x, y, p, f[, d])
        For each pattern, sets f[k] from the students' fields x and the teachers' fields y.
        What it returns, a number or a tuple, is averaged over the bag. In `d` it may set the steps
        of the variables, and d.J[k, j], that of student k along student j.
    bag(x, y, mean, p, g[, d])
        For each pattern again at the end of the bag, sets g[k].
    error(x, y, p)
        Returns the error on one pattern.
    eps_g(J, B, p)
        Returns the mean of `error` in closed form. Without it or `signs`, the mean is sampled.
    """

    step: Function
    _: KW_ONLY
    error: Function
    parameters: Mapping[str, Parameter] = field(default_factory=dict)
    variables: Mapping[str, Variable] = field(default_factory=dict)
    observables: Mapping[str, Function | Observable] = field(default_factory=dict)
    bag: Function | None = None
    eps_g: Function | None = None
    exact: Exact | None = None
    known: KnownTerm | None = None
    # "committee": y holds all M fields. "ensemble": it holds one, of a teacher drawn at random.
    teachers: Literal["committee", "ensemble"] = "committee"
    fixed: Mapping[str, int] = field(default_factory=dict)  # those of K, M, L that are not keys
    symmetric: bool = False  # whether it is invariant under permutations of students and teachers
    signs: bool | SignsClaim = False  # whether `step`, `bag` and `error` read only signs
    normals: Size = 0  # the length of p.normal
    uniforms: Size = 0  # the length of p.uniform
    decay: str | None = None  # the parameter that is the weight decay γ

    def __post_init__(self) -> None:
        _require_functions(step=self.step, error=self.error)
        optional = {"bag": self.bag, "eps_g": self.eps_g}
        _require_functions(**{name: f for name, f in optional.items() if f is not None})
        if not isinstance(self.exact, Exact | None):
            raise RuleError("`exact` must be an Exact, as in Exact(averages)")
        if not isinstance(self.known, KnownTerm | None):
            raise RuleError("`known` must be a KnownTerm, as in KnownTerm(term, response)")
        if not isinstance(self.signs, bool | SignsClaim):
            raise RuleError(f"`signs` must be True or False, not {self.signs!r}")
        if isinstance(self.signs, SignsClaim) and self.signs != (self.step, self.bag, self.error):
            object.__setattr__(self, "signs", False)
        self._check_declarations()
        if self.teachers not in ("committee", "ensemble"):
            raise RuleError(f"`teachers` must be 'committee' or 'ensemble', not {self.teachers!r}")
        if not set(self.fixed) <= {"K", "M", "L"}:
            raise RuleError(f"`fixed` may contain only K, M and L, not {list(self.fixed)}")
        _require_size("normals", self.normals, 0, math.inf)
        _require_size("uniforms", self.uniforms, 0, math.inf)

    def _check_declarations(self) -> None:
        for group in ("parameters", "variables", "observables"):
            if not isinstance(getattr(self, group), Mapping):
                raise RuleError(f"`{group}` must be a dict that maps names to declarations")
        for declaration_class, declarations in (
            (Parameter, self.parameters),
            (Variable, self.variables),
        ):
            for name, declaration in declarations.items():
                if not isinstance(declaration, declaration_class):
                    kind = declaration_class.__name__
                    raise RuleError(f"{kind.lower()} {name!r} must be a {kind}, as in {kind}(0.1)")
        check_names(self.parameters, self.variables, self.observables)
        _require_functions(
            **{name: f for name, f in self.observables.items() if not isinstance(f, Observable)}
        )
        if self.decay is not None and self.decay not in self.parameters:
            raise RuleError(f"decay = {self.decay!r} is not one of the rule's parameters")
        if self.decay is not None and self.parameters[self.decay].size:
            raise RuleError(f"decay = {self.decay!r} must be one number, but it has a `size`")
