"""Selects the checks that a model needs, and caches those that have passed."""

import threading
from collections.abc import Hashable, Iterable, Iterator
from itertools import count
from typing import NamedTuple

import numpy as np

from fastar.compiler.dependencies import DependencyGraph
from fastar.compiler.origins import find_built_in_with_functions
from fastar.compiler.rule_code import RuleCode, get_unit_counts
from fastar.compiler.signatures import AVERAGED_ROLES, RuleShape, UnitCounts
from fastar.compiler.validation.formulas import FormulaCheck
from fastar.compiler.validation.inputs import make_typical_students
from fastar.compiler.validation.invariance import InvarianceCheck, SignCheck
from fastar.compiler.validation.reference_evaluator import ReferenceEvaluator
from fastar.compiler.validation.rule_instance import RuleInstance
from fastar.compiler.validation.static_checks import check_reproducibility, check_step_writes
from fastar.compiler.validation.symmetry import SymmetryCheck
from fastar.model.model import Model
from fastar.numerics.jit.vector import WIDE_LANES
from fastar.rules.loading import get_imported_built_ins

# Every point of a sweep or a schedule gets a quick check. The first few get a thorough one, and so
# does every `_THOROUGH_INTERVAL`-th after them.
_INITIAL_THOROUGH_COUNT, _THOROUGH_INTERVAL = 8, 128
_MAX_CACHED_CHECKS = 12  # each holds megabytes of patterns
_INVARIANCE_CHECKS: dict[str, type[InvarianceCheck]] = {
    "symmetric": SymmetryCheck,
    "signs": SignCheck,
}


class _Claim(NamedTuple):
    """A property that a rule declares, and that a check can refute."""

    name: str  # a key of `_INVARIANCE_CHECKS`, or the role of a formula
    roles: tuple[str, ...]  # the per-pattern functions that it concerns
    width: int  # of their tiles
    value_indices: tuple[int, ...]  # of the parameter values that it can depend on


class RuleValidator:
    """Validates `code` for all models of a run. Built-in rules are left to the test suite."""

    def __init__(self, code: RuleCode) -> None:
        self.code = code
        self._is_built_in = code.rule in get_imported_built_ins().values()
        self._point_counter = count()
        self._shapes: dict[UnitCounts, RuleShape] = {}
        self._claims: dict[Hashable, list[_Claim]] = {}
        self._checks: dict[Hashable, FormulaCheck | InvarianceCheck] = {}
        self._passed: set[Hashable] = set()
        self._lock = threading.Lock()  # a check overwrites its tiles, so only one may run

    def get_shape(self, model: Model) -> RuleShape:
        """Return the shape for `model`. `step` runs as Python to find its `tuple_length`."""
        if (sizes := get_unit_counts(model)) not in self._shapes:
            shape = self.code.make_shape(model, tuple_length=0)
            if not self._is_built_in:
                check_reproducibility(self.code)
                instance = RuleInstance(self.code, model, shape, shape.layout.pack(model))
                evaluator = ReferenceEvaluator(
                    instance, make_typical_students(model), alpha=1.0, pattern_count=4
                )
                shape = self.code.make_shape(model, evaluator.find_tuple_length())
            self._shapes[sizes] = shape
        return self._shapes[sizes]

    def start_next_point(self) -> bool:
        """Count one more point of a sweep, and return whether its checks are thorough."""
        return _is_thorough_point(next(self._point_counter))

    def validate(
        self,
        instances: Iterable[RuleInstance],
        roles: tuple[str, ...],
        width: int,
        is_thorough: bool,
    ) -> None:
        """Raise `RuleError` unless `roles` and the claims about them hold for all `instances`.

        The tiles have `width` lanes. Without `is_thorough`, every check is a quick one.
        """
        for index, instance in enumerate(() if self._is_built_in else instances):
            self._validate_instance(
                instance, roles, width, is_thorough and _is_thorough_point(index)
            )

    def _validate_instance(
        self, instance: RuleInstance, roles: tuple[str, ...], width: int, is_thorough: bool
    ) -> None:
        sizes, values = (instance.shape.sizes, instance.cluster_count), instance.values.tolist()
        with self._lock:
            if (request := (sizes, roles, width)) not in self._claims:
                claims = list(_iterate_claims(instance, roles, width))
                self._compare_with_python(
                    instance, [(roles, width), *((c.roles, c.width) for c in claims)]
                )
                self._claims[request] = claims
            for claim in self._claims[request]:
                case = (
                    claim,
                    sizes,
                    instance.model.teachers,
                    *[values[i] for i in claim.value_indices],
                )
                if (case, is_thorough) not in self._passed:
                    with np.errstate(all="ignore"):
                        self._get_check(instance, claim, is_thorough).run(instance)
                    self._passed |= {(case, is_thorough), (case, False)}

    def _compare_with_python(
        self, instance: RuleInstance, requests: list[tuple[tuple[str, ...], int]]
    ) -> None:
        """Compare compiled code with plain Python, for each (roles, width) in `requests`."""
        evaluator = ReferenceEvaluator(
            instance, make_typical_students(instance.model), alpha=1.0, pattern_count=WIDE_LANES
        )
        evaluator.evaluate_all({role for roles, _ in requests for role in roles})
        if not self._claims:  # this is the first request
            check_step_writes(self.code, evaluator.returning_roles)
        for roles, width in requests:
            for role in roles:
                evaluator.compare_compiled(role, width)

    def _get_check(
        self, instance: RuleInstance, claim: _Claim, is_thorough: bool
    ) -> FormulaCheck | InvarianceCheck:
        """Return the check of `claim`, which is reused for all teachers and parameter values."""
        depends_on_L = claim.name in AVERAGED_ROLES or "position" in instance.shape.reads
        L = instance.get_bag_length(claim.roles) if depends_on_L else 1
        key = claim, instance.shape.sizes, instance.cluster_count, L, is_thorough
        check = self._checks.pop(key, None) or (
            FormulaCheck(instance, claim.name, is_thorough)
            if claim.name in AVERAGED_ROLES
            else _INVARIANCE_CHECKS[claim.name](instance, claim.roles, claim.width, is_thorough)
        )
        self._checks[key] = check  # the dictionary is in order of last use
        if len(self._checks) > _MAX_CACHED_CHECKS:
            del self._checks[next(iter(self._checks))]
        return check


def _is_thorough_point(point: int) -> bool:
    return point < _INITIAL_THOROUGH_COUNT or point % _THOROUGH_INTERVAL == 0


def _iterate_claims(instance: RuleInstance, roles: tuple[str, ...], width: int) -> Iterator[_Claim]:
    """Yield the claims that the use of `roles` relies on, except those of a built-in rule."""
    model, rule = instance.model, instance.model.rule
    if rule.symmetric and model.K + model.M > 2 and {"step", "averages"} & set(roles):
        step_request = ("step", "bag"), width if "step" in roles else WIDE_LANES
        for claim_roles, tile_width in (step_request, (("error",), WIDE_LANES)):
            built_in = find_built_in_with_functions(rule, claim_roles)
            if not (built_in and built_in.symmetric):
                yield _make_claim(instance, "symmetric", claim_roles, tile_width)
    for sign_roles in (("step", "bag"), ("error",)) if rule.signs else ():
        built_in = find_built_in_with_functions(rule, sign_roles)
        if {"step", sign_roles[0]} & set(roles) and not (built_in and built_in.signs):
            yield _make_claim(instance, "signs", sign_roles, width)
    for formula in (role for role in roles if role in AVERAGED_ROLES):
        # Built-in averages also depend on their own rule's `fixed`, `teachers` and `obstacle`.
        if formula == "averages" or not find_built_in_with_functions(
            rule, (formula, *AVERAGED_ROLES[formula])
        ):
            yield _make_claim(instance, formula, AVERAGED_ROLES[formula], WIDE_LANES)


def _make_claim(instance: RuleInstance, name: str, roles: tuple[str, ...], width: int) -> _Claim:
    """Return the claim `name` about `roles`, with the parameters that their code reads."""
    roles = instance.select_defined_roles(roles)
    graph = DependencyGraph(
        [instance.code.functions[role] for role in instance.select_defined_roles((name, *roles))]
    )
    read_names = graph.attributes | (
        {"L"} if "bag" in roles or "position" in graph.attributes else set()
    )
    return _Claim(
        name,
        roles,
        width,
        tuple(instance.shape.layout.iterate_indices(read_names, *instance.shape.sizes[:2])),
    )
