"""`Spec`: the validated tables, the model and the initial condition at any sweep point."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from fastar.compiler import RuleIdentity, compute_rule_identity
from fastar.errors import SpecError
from fastar.model import Model, build_model
from fastar.model.schedule import Schedule
from fastar.model.state import Start, build_start
from fastar.numerics.arrays import Floats
from fastar.paths import expand_home
from fastar.rules.contract import Rule
from fastar.rules.loading import BUILT_IN_NAMES, load_rule
from fastar.runner.spec.alpha_grid import build_alpha_grid
from fastar.runner.spec.document import (
    Document,
    SpecSource,
    apply_setting,
    pop_flattened_table,
    read_document,
    set_key,
)
from fastar.runner.spec.parameter_refs import (
    check_parameter_ref,
    get_overridden_keys,
    list_parameter_ranges,
    normalize_parameter_name,
)
from fastar.runner.spec.schedules import build_schedules, check_schedules
from fastar.runner.spec.sweep import (
    SweepAxis,
    SweepPoint,
    expand_range,
    group_axes_by_line,
    list_rows,
    parse_axes,
    select_lines,
)
from fastar.runner.spec.tables import (
    GROUPS,
    RANGED_DATA,
    SEARCH_GROUPS,
    STARTLESS_GROUPS,
    TABLE_NAMES,
    TABLES,
    build_model_schema,
    build_start_schema,
)
from fastar.runner.spec.validation import require_table, validate_table
from fastar.runner.spec.values import format_value, match_choice


def load_spec(source: SpecSource, settings: Iterable[str] = ()) -> Spec:
    """Return the spec in `source`, a path or a mapping, with the KEY=VALUE `settings` applied.

    Each key is validated by itself; `build_problem` checks their combination.
    """
    document, directory = read_document(source)
    for setting in settings:
        apply_setting(document, setting)
    return Spec(document, directory)


class Spec:
    """A validated spec. Objects that several sweep points share are built once and cached.

    The constructor consumes `document`. A rule file is resolved relative to `directory`. If `rules`
    is given, the document may name only these rules, and no rule file is read.

    `tables` lists the names of the tables that are present ("" is the root), `groups` those that
    produce a result group, and `sweep` the swept axes.
    """

    def __init__(
        self, document: Document, directory: Path, rules: Mapping[str, Rule] | None = None
    ) -> None:
        self.directory, self._may_load_rules = directory, rules is None
        self.rules = dict(rules or {})  # by the name that a result records
        self.identities: dict[str, RuleIdentity] = {}  # computed on load: files may change later
        self._cache: dict[tuple[Any, ...], Any] = {}
        self.sweep = parse_axes(pop_flattened_table(document, "sweep"))
        self._raw_schedule = pop_flattened_table(document, "schedule")
        for axis in self.sweep:
            if axis.key in self._raw_schedule:
                raise SpecError(f"{axis.key}: is both swept and scheduled; choose one")
            set_key(document, axis.key, axis.values[0])
        self._raw_tables = {name: document.pop(name) for name in TABLE_NAMES if name in document}
        self._raw_tables = {"": document, "model": {}, "start": {}} | self._raw_tables
        self.tables = [name for name in ("", *TABLE_NAMES) if name in self._raw_tables]
        self.groups = [name for name in GROUPS if name in self._raw_tables]
        for name in self.tables:
            self._store_validated_lists(name, self.get_table(name, {}))
        lines = group_axes_by_line(self.sweep)
        for axis in self.sweep:  # extrema first, so that a long sweep with a bad bound fails fast
            for row in _find_extremum_indices(axis.values):
                self._validate_swept_value(axis, lines[axis.line], row)
        self.sweep = [axis for line in lines.values() for axis in self._validate_line(line)]

    @property
    def title(self) -> str:
        return self.get_table("", {})["title"]

    @property
    def is_rule_swept(self) -> bool:
        return any(axis.key == "model.rule" for axis in self.sweep)

    def has_explicit_key(self, table: str, key: str) -> bool:
        """Return whether the spec sets or sweeps `key` of `table`, instead of using its default."""
        return key in self._raw_tables.get(table, {})

    def get_axes(self, group: str) -> list[SweepAxis]:
        """Return the swept axes that affect `group`, with the other axes of their lines."""
        return select_lines(self.sweep, lambda axis: self.is_key_used(group, axis.key))

    def is_key_used(self, group: str, key: str) -> bool:
        """Return whether `key`, such as "seed" or "model.lam", can affect `group`."""
        unused_keys = set() if group == "simulation" else {"start.random"}
        if group in SEARCH_GROUPS and all(axis.key != f"{group}.parameter" for axis in self.sweep):
            unused_keys.update(get_overridden_keys(self.get_table(group, {})))
        if group in STARTLESS_GROUPS:
            sphere_sweeps = [axis.values for axis in self.sweep if axis.key == "model.sphere"]
            on_sphere = any(sphere_sweeps) or self.get_table("model", {}).get("sphere") is True
            unused_keys.update(("start.R0",) if on_sphere else ("start.R0", "start.Q0"))
        used_prefixes = ("seed", "schedule", group, *GROUPS[group])
        return key.partition(".")[0] in used_prefixes and key not in unused_keys

    def get_table(self, name: str, point: SweepPoint) -> dict[str, Any]:
        """Return the settings of the table `name` at `point`, with defaults.

        An absent table counts as empty. The dictionary is cached, so do not modify it.
        """
        depends_on_rule = name == "start" and self.is_rule_swept
        rule_name = self.get_table("model", point)["rule"] if depends_on_rule else None
        return self._get_cached(
            (name, rule_name), (name,), point, lambda: self._validate_table(name, point)
        )

    def get_model(self, point: SweepPoint) -> Model:
        """Return the model at `point`."""

        def build() -> Model:
            settings = dict(self.get_table("model", point))
            settings |= {
                f"data.{key}": value for key, value in self.get_table("data", point).items()
            }
            rule_name = settings.pop("rule")
            rule = self.rules[rule_name]
            make_model = partial(build_model, rule, settings | self.get_schedules(rule_name))
            # Points share the teachers of a template, whose caches can take megabytes.
            shared_point = _drop_rule_parameters(point, rule)
            return make_model(
                template=self._get_cached("Template", ("model", "data"), shared_point, make_model)
            )

        return self._get_cached("Model", ("model", "data"), point, build)

    def get_schedule_table(self, rule_name: str) -> Document:
        """Return [schedule], validated for the rule called `rule_name`."""
        check = partial(check_schedules, self.rules[rule_name], self._raw_schedule)
        return self._get_cached(("schedule", rule_name), (), {}, check)

    def get_schedules(self, rule_name: str) -> dict[str, Schedule]:
        """Return the schedules of the rule called `rule_name`, by parameter name."""
        build = partial(build_schedules, self.rules[rule_name], self.get_schedule_table(rule_name))
        return self._get_cached(("Schedules", rule_name), (), {}, build)

    def get_start(self, point: SweepPoint) -> Start:
        """Return the initial condition at `point`."""

        def build() -> Start:
            return build_start(self.get_model(point), self.get_table("start", point))

        shared_point = _drop_rule_parameters(point, self.get_model(point).rule)
        return self._get_cached("Start", ("model", "data", "start"), shared_point, build)

    def get_alpha_grid(self, point: SweepPoint) -> Floats:
        """Return the output values of α at `point`."""

        def build() -> Floats:
            return build_alpha_grid(self.get_table("alpha", point))

        return self._get_cached("grid", ("alpha",), point, build)

    def _get_cached[T](
        self, tag: Hashable, tables: tuple[str, ...], point: SweepPoint, build: Callable[[], T]
    ) -> T:
        """Return `build()`, cached by `tag` and by the indices of `point` on axes in `tables`."""
        key = (tag, *(point.get(axis.key, 0) for axis in self.sweep if axis.table in tables))
        if key not in self._cache:
            self._cache[key] = build()
        return self._cache[key]

    def _validate_table(self, name: str, point: SweepPoint) -> dict[str, Any]:
        """Return the validated settings of the table `name` at `point`."""
        require_table(name, self._raw_tables.get(name, {}))
        raw_table = self._raw_tables.get(name, {}) | {
            axis.name: axis.values[point.get(axis.key, 0)]
            for axis in self.sweep
            if axis.table == name
        }
        if name in SEARCH_GROUPS and "parameter" in raw_table:
            rule = next(iter(self.rules.values()))
            raw_table["parameter"] = normalize_parameter_name(name, rule, raw_table["parameter"])
        if name == "data":
            for key in RANGED_DATA:
                if isinstance(raw_table.get(key), dict):
                    raw_table[key] = expand_range(f"data.{key}", raw_table[key])
        if name == "start":
            rule = self.rules[self.get_table("model", point)["rule"]]
            return validate_table(name, build_start_schema(rule), raw_table)
        if name != "model":
            return validate_table(name, TABLES[name], raw_table)
        raw_table["rule"] = self._load_rule(raw_table.get("rule"))
        rule = self.rules[raw_table["rule"]]
        schema = build_model_schema(rule)
        if misplaced := sorted((raw_table.keys() & rule.variables) - {*schema.list_keys()}):
            raise SpecError(f"model.{misplaced[0]}: is learned, so its start belongs in [start]")
        for key, entry in self.get_schedule_table(raw_table["rule"]).items():
            if key.startswith("model."):
                raw_table[key.removeprefix("model.")] = entry["values"][0]
        return validate_table(name, schema, self._get_placeholder_values(rule) | raw_table)

    def _get_placeholder_values(self, rule: Rule) -> dict[str, float]:
        """Return values for the parameters of `rule` that every group varies.

        [model] may omit these parameters, so their lower bounds serve as placeholders.
        """
        if not self.groups or not set(self.groups) <= set(SEARCH_GROUPS):
            return {}
        tables = {group: self.get_table(group, {}) for group in self.groups}
        for group, table in tables.items():
            for name, between in list_parameter_ranges(table):
                check_parameter_ref(group, rule, name, between)
        first, *others = map(get_overridden_keys, tables.values())
        return {
            key.removeprefix("model."): value
            for key, value in first.items()
            if key.startswith("model.") and all(key in other for other in others)
        }

    def _store_validated_lists(self, name: str, validated: dict[str, Any]) -> None:
        """Replace the raw lists of the table `name` by those in `validated`.

        Other sweep points then skip their validation.
        """
        raw_table = self._raw_tables[name]
        raw_table |= {
            key: validated[key] for key, value in raw_table.items() if isinstance(value, list)
        }

    def _load_rule(self, value: Any) -> str:
        """Register the rule that `value` of `model.rule` denotes, and return its recorded name."""
        if isinstance(value, Rule):
            identity = self._get_cached(value, (), {}, lambda: compute_rule_identity(value))
            name = f"<Rule {identity.digest[:12]}>"
            if self.rules.setdefault(name, value) is not value:
                raise SpecError("model.rule: two of these rules have the same code")
            self.identities[name] = identity
            return name
        if not isinstance(value, str):
            cause = "is required" if value is None else f"cannot be {format_value(value)}"
            raise SpecError(
                f"model.rule: {cause}; give {', '.join(BUILT_IN_NAMES)} or 'file.py:name'"
            )
        value = match_choice(value, BUILT_IN_NAMES) or ":".join(
            map(str.strip, value.rsplit(":", 1))
        )
        if not value.isprintable():
            raise SpecError(f"model.rule: {format_value(value)} contains a non-printable character")
        if value not in self.rules:
            if not self._may_load_rules:
                raise SpecError(
                    f"model.rule: {format_value(value)} is not one of {', '.join(self.rules)}"
                )
            # The recorded name keeps its `~`, so that a result does not reveal the home directory.
            self.rules[value] = load_rule(expand_home(value), self.directory)
            self.identities[value] = compute_rule_identity(self.rules[value])
        return value

    def _validate_line(self, line: list[SweepAxis]) -> list[SweepAxis]:
        """Return the axes of `line`, validated. Reject unused keys and duplicate rows."""
        validated = []
        for axis in line:
            if self.groups and not any(self.is_key_used(group, axis.key) for group in self.groups):
                groups = "], [".join(self.groups)
                raise SpecError(f"sweep: {axis.key} has no effect on [{groups}]")
            values = [
                self._validate_swept_value(axis, line, row) for row in range(len(axis.values))
            ]
            validated.append(axis._replace(values=values))
        seen = set()
        for row in list_rows(validated):
            if repr(row) in seen:
                value = format_value(list(row) if row[1:] else row[0])
                raise SpecError(f'sweep."{line[0].line}": has the value {value} twice')
            seen.add(repr(row))
        return validated

    def _validate_swept_value(self, axis: SweepAxis, line: list[SweepAxis], row: int) -> Any:
        """Return the validated value of `axis` in the given `row` of its `line`."""
        return self.get_table(axis.table, {member.key: row for member in line})[axis.name]


def _find_extremum_indices(values: list[Any]) -> list[int]:
    """Return the indices of the minimum and the maximum of `values`, if all are numbers."""
    if not all(isinstance(value, int | float) for value in values):
        return []
    return [extremum(range(len(values)), key=values.__getitem__) for extremum in (min, max)]


def _drop_rule_parameters(point: SweepPoint, rule: Rule) -> SweepPoint:
    """Return `point` without the parameters of `rule`, which never affect teachers or start."""
    parameter_keys = {f"model.{name}" for name in rule.parameters}
    return {key: index for key, index in point.items() if key not in parameter_keys}
