"""A rule bound to a model, whose functions are compiled and validated on demand."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from copy import copy
from dataclasses import replace
from functools import cache, cached_property
from typing import Any, Self
from weakref import WeakKeyDictionary

import numpy as np

from fastar.compiler.applicability import get_unsupported_data_reason, is_eps_g_sign_sum
from fastar.compiler.bag_sums import TOO_MANY_SUMS_MESSAGE, BagSumCost, select_largest_cost
from fastar.compiler.error_messages import get_definition_location
from fastar.compiler.kernel_interface import RuleFunctionTable, make_sign_descriptor
from fastar.compiler.parameter_values import ScheduleTable
from fastar.compiler.rule_code import RuleCode
from fastar.compiler.signatures import AVERAGED_ROLES, SIGNATURES
from fastar.compiler.validation import (
    RuleInstance,
    RuleValidator,
    check_near_state,
    count_bag_sums,
    find_updated_variables,
)
from fastar.errors import RuleError
from fastar.model.model import Model
from fastar.model.state.coordinates import Students
from fastar.model.state.start import merge_blocks
from fastar.numerics.jit.interpreter import run_compilation
from fastar.numerics.jit.vector import LANES
from fastar.rules.contract import Observable, Rule, as_observable
from fastar.rules.loading import get_imported_built_ins

_TableRequest = tuple[tuple[str, ...], int]  # roles, and the width of a tile

# The function tables that each successful `compile_all` of `BoundRule.prepare_once` requested.
_prepared_requests: dict[tuple[object, ...], list[_TableRequest]] = {}
_pinned_validators: dict[Rule, RuleValidator] = {}
_observable_rules: WeakKeyDictionary[Rule, dict[str, Rule]] = WeakKeyDictionary()


@contextmanager
def pin_rules(rules: Iterable[Rule]) -> Iterator[None]:
    """Analyse each of `rules` once for all models that are bound within the context.

    These models share one validator, so a check that has passed is not repeated.
    """
    rules = [each for rule in rules for each in (rule, *_get_observable_rules(rule).values())]
    validators = {
        rule: RuleValidator(_read_rule_code(rule))
        for rule in rules
        if rule not in _pinned_validators
    }
    _pinned_validators.update(validators)
    try:
        yield
    finally:
        for rule in validators:
            _pinned_validators.pop(rule, None)


def _get_observable_rules(rule: Rule) -> dict[str, Rule]:
    """Return, for each observable of `rule`, a rule that has it as its `error`.

    An observable is then validated and measured in the same way as ε_g.
    """

    def make_rule(observable: Observable) -> Rule:
        cleared_fields: dict[str, Any] = {
            "observables": {},
            "exact": None,
            "known": None,
            "signs": False,
        }
        return replace(rule, error=observable.function, eps_g=observable.mean, **cleared_fields)

    if rule not in _observable_rules:
        _observable_rules[rule] = {
            name: make_rule(as_observable(declared)) for name, declared in rule.observables.items()
        }
    return _observable_rules[rule]


def make_observable_models(model: Model) -> dict[str, Model]:
    """Return, for each observable of `model`, a model that has its mean as ε_g."""
    return {
        name: replace(model, rule=rule) for name, rule in _get_observable_rules(model.rule).items()
    }


def _read_rule_code(rule: Rule) -> RuleCode:
    """Return the code of `rule`. It is cached for built-in rules, which cannot be edited."""
    is_built_in = rule in get_imported_built_ins().values()
    return _read_built_in_code(rule) if is_built_in else RuleCode(rule)


_read_built_in_code = cache(RuleCode)


def _get_sign_formula_address(role: str) -> int:
    # Imported late, since the import computes quadrature nodes.
    from fastar.compiler.sign_formulas import compile_sign_formula

    return compile_sign_formula(role).address


class BoundRule:
    """The rule of `model`, with that model's sizes and parameter values.

    With `use_sign_sums`, a sum over sign vectors replaces the rule's own `averages`.
    """

    def __init__(self, model: Model, use_sign_sums: bool = False) -> None:
        self.model = model
        is_sign_sum = {"averages": use_sign_sums, "eps_g": is_eps_g_sign_sum(model)}
        self._sign_sum_roles = tuple(role for role in is_sign_sum if is_sign_sum[role])
        self._validator = _pinned_validators.get(model.rule) or RuleValidator(
            _read_rule_code(model.rule)
        )
        self._code = self._validator.code
        self._is_thorough = model.rule not in _pinned_validators
        self.shape = self._validator.get_shape(model)
        self._instance = self._make_instance(model)
        self._function_tables: dict[_TableRequest, RuleFunctionTable] = {}
        self._needs_validation = True

    def copy_with_model(self, model: Model) -> Self:
        """Return this rule with the values of `model`, which are not validated.

        This serves searches that try many values, and validate only the final ones.
        """
        other = copy(self)
        other.model = replace(model, rule=self.model.rule)
        other._instance = self._make_instance(other.model)
        other._function_tables, other._needs_validation = {}, False
        other.observables = {
            name: each.copy_with_model(model) for name, each in self.observables.items()
        }
        return other

    @property
    def reads_alpha(self) -> bool:
        """Whether the rule's code reads `p.alpha`."""
        return "alpha" in self.shape.reads

    @property
    def is_autonomous(self) -> bool:
        """Whether neither the rule's code nor a schedule depends on α."""
        return not (self.reads_alpha or self.model.schedules)

    @cached_property
    def observables(self) -> dict[str, BoundRule]:
        """For each observable, a bound rule that has it as its `error`."""
        models = make_observable_models(self.model)
        return {name: _BoundObservable(model, name) for name, model in models.items()}

    def _make_instance(self, model: Model) -> RuleInstance:
        return RuleInstance(self._code, model, self.shape, self.shape.layout.pack(model))

    def _iterate_snapshots(self) -> Iterable[RuleInstance]:
        if not self.model.schedules:
            return [self._instance]
        return map(self._make_instance, self.model.snapshots)

    def get_function_table(self, *roles: str, width: int = LANES) -> RuleFunctionTable:
        """Return a table with those of `roles` that the rule defines, compiled and validated.

        The per-pattern functions take tiles of `width` lanes. Raise `RuleError` if a check fails.
        """
        if (roles, width) not in self._function_tables:
            self._function_tables[roles, width] = self._make_function_table(roles, width)
        return self._function_tables[roles, width]

    def _make_function_table(self, roles: tuple[str, ...], width: int) -> RuleFunctionTable:
        model, instance = self.model, self._instance
        sign_sum_roles = [role for role in roles if role in self._sign_sum_roles]
        defined_roles = instance.select_defined_roles(
            tuple(r for r in roles if r not in sign_sum_roles and self._is_applicable(r))
        )
        averaged_addresses = self._get_averaged_addresses(sign_sum_roles)
        if defined_roles and self._needs_validation:
            self._validator.validate(
                self._iterate_snapshots(), defined_roles, width, self._is_thorough
            )
        addresses = dict.fromkeys(SIGNATURES, 0)
        addresses |= {role: instance.get_address(role, width) for role in defined_roles}
        addresses |= {role: _get_sign_formula_address(role) for role in sign_sum_roles}
        return RuleFunctionTable(
            rows=self.shape.rows,
            values=instance.values,
            schedule_table=ScheduleTable.from_model(model, self.shape.layout),
            L=model.L,
            normals=model.normal_count,
            uniforms=model.uniform_count,
            sphere=model.sphere,
            decay=model.decay,
            drift=float(model.data.drift),
            weights=model.data.weights,
            sign_descriptor=make_sign_descriptor(model, self.shape.rows, averaged_addresses),
            **addresses,
        )

    def _is_applicable(self, role: str) -> bool:
        """Return whether `role` is valid for the model's `[data]`. "known" needs "response"."""
        formula = "response" if role == "known" else role
        return formula not in AVERAGED_ROLES or not get_unsupported_data_reason(self.model, formula)

    def _get_averaged_addresses(self, formulas: list[str]) -> dict[str, int]:
        """Return the addresses of the functions that `formulas` call on each sign vector."""
        roles = [role for formula in formulas for role in AVERAGED_ROLES[formula]]
        return {role: getattr(self.get_function_table(*roles), role) for role in roles}

    def count_bag_sums(self) -> BagSumCost:
        """Return the largest cost of the bag sums for `signs=True`, without compiling the rule."""
        return select_largest_cost(map(count_bag_sums, self._iterate_snapshots()))

    def find_updated_variables(self) -> np.ndarray:
        """Return a mask of the variables' entries that the rule updates, without compiling it.

        Scheduled parameters have their initial values.
        """
        return find_updated_variables(self._instance)

    def prepare_once(self, purpose: object, compile_all: Callable[[], object]) -> None:
        """Call `compile_all`, unless it has succeeded for this code, shape and `purpose` before.

        The functions that it requested are validated in either case, at this model's values.
        """
        self._is_thorough = self._validator.start_next_point()
        applicability = tuple(map(self._is_applicable, AVERAGED_ROLES))
        key = (
            self._code.dependencies.digest,
            self.shape,
            self._sign_sum_roles,
            applicability,
            purpose,
        )
        if key not in _prepared_requests:
            run_compilation(compile_all)
            _prepared_requests[key] = list(self._function_tables)
        for roles, width in _prepared_requests[key]:
            self.get_function_table(*roles, width=width)

    def find_rule_error(self, students: Students, alpha: float) -> str | None:
        """Return the message of a rule error near `students` at `alpha`, or None."""
        widths = {role: width for roles, width in self._function_tables for role in roles}
        widths = {role: width for role, width in widths.items() if role not in self._sign_sum_roles}
        widths = {role: width for role, width in widths.items() if self._is_applicable(role)}
        instance = self._make_instance(self.model.get_snapshot(alpha))
        students = merge_blocks(self.model, students)
        try:
            check_near_state(instance, widths, students, alpha)
            if (
                "averages" in self._sign_sum_roles
                and not count_bag_sums(instance, (students, alpha)).sum_count
            ):
                raise instance.make_error("step", f"{TOO_MANY_SUMS_MESSAGE}; use 'monte-carlo'")
        except RuleError as error:
            return f"{error} (by α = {alpha:g})"
        return None

    def explain_failure(self, students: Students, alpha: float) -> str:
        """Return an error message for a rule that gave NaN at or soon after `students`, `alpha`."""
        is_exact = any("averages" in roles for roles, _ in self._function_tables)
        function = self._code.functions[
            "averages" if is_exact and "averages" not in self._sign_sum_roles else "step"
        ]
        fallback = f"the rule gave NaN or an infinite value, or raised an error, by α = {alpha:g}"
        return (
            self.find_rule_error(students, alpha)
            or f"{get_definition_location(function)}: {fallback}"
        )


class _BoundObservable(BoundRule):
    """The observable `name` as a bound rule, whose error messages name it instead of `error`."""

    def __init__(self, model: Model, name: str) -> None:
        super().__init__(model)
        self._name = name

    def _make_function_table(self, roles: tuple[str, ...], width: int) -> RuleFunctionTable:
        try:
            return super()._make_function_table(roles, width)
        except RuleError as error:
            raise RuleError(self._rewrite_message(str(error))) from None

    def explain_failure(self, students: Students, alpha: float) -> str:
        fallback = f"the observable `{self._name}` is NaN or infinite at α = {alpha:g}"
        return self._rewrite_message(self.find_rule_error(students, alpha) or fallback)

    def _rewrite_message(self, message: str) -> str:
        name = f"`{self._name}`"
        message = message.replace("`eps_g` gives ε_g =", f"the `mean` of {name} is")
        return message.replace("`eps_g`", f"the `mean` of {name}").replace("`error`", name)
