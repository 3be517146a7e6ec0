"""A rule together with values for all its keys, its teachers and its data distribution."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

from fastar.errors import SpecError
from fastar.model.data import DRIFT_KEY, DataDistribution, build_data
from fastar.model.keys import (
    decode_settings,
    encode_setting,
    fill_in_defaults,
    get_fixed_sizes,
    parse_sized_list,
)
from fastar.model.matrices import pseudo_inverse
from fastar.model.schedule import Schedule, evaluate_schedules, iterate_joint_values
from fastar.model.teachers import Teachers, get_teachers_class
from fastar.numerics.arrays import Floats
from fastar.rules.contract import Rule, Size, resolve_size


@dataclass(frozen=True, eq=False)
class Model:
    """A validated model. `settings`, `parameter_values`, `decay` and `data` are those at α = 0."""

    rule: Rule
    # The keys of `[model]`, and those of `[data]` in the form "data.drift". Defaults are omitted,
    # since some must be recomputed when other keys change.
    explicit_settings: Mapping[str, Any]
    settings: Mapping[str, Any]  # every key of `[model]` but `rule`, and K, M and L if fixed
    teachers: Teachers
    data: DataDistribution
    schedules: Mapping[str, Schedule]  # of the keys that depend on α

    @property
    def K(self) -> int:
        """The number of students."""
        return int(self.settings["K"])

    @property
    def M(self) -> int:
        """The number of teacher fields that the rule reads."""
        return int(self.settings["M"])

    @property
    def L(self) -> int:
        """The number of patterns in a bag."""
        return int(self.settings["L"])

    @property
    def decay(self) -> float:
        """The weight decay γ."""
        return float(self.settings[self.rule.decay]) if self.rule.decay else 0.0

    @property
    def sphere(self) -> bool:
        """Whether the students keep their lengths."""
        return self.settings.get("sphere", False)

    @property
    def has_decay(self) -> bool:
        """Whether the weight decay is nonzero at any α."""
        return any(snapshot.decay for snapshot in self.snapshots)

    @property
    def has_drift(self) -> bool:
        """Whether the teachers drift at any α."""
        return self.data.drift > 0 or DRIFT_KEY in self.schedules

    def resolve_size(self, size: Size) -> int:
        """Return `size`, which may be "K" or "M", as an integer."""
        return int(resolve_size(size, self.K, self.M))

    @property
    def normal_count(self) -> int:
        """The length of `p.normal`."""
        return self.resolve_size(self.rule.normals)

    @property
    def uniform_count(self) -> int:
        """The length of `p.uniform`."""
        return self.resolve_size(self.rule.uniforms)

    @cached_property
    def variable_slices(self) -> dict[str, slice]:
        """The slice of each of the rule's variables in the array that concatenates them."""
        counts = [self.resolve_size(variable.size) for variable in self.rule.variables.values()]
        all_bounds = pairwise(accumulate(counts, initial=0))
        return {
            name: slice(*bounds)
            for name, bounds in zip(self.rule.variables, all_bounds, strict=True)
        }

    @property
    def variable_count(self) -> int:
        """The total number of entries of the rule's variables."""
        return max((entries.stop for entries in self.variable_slices.values()), default=0)

    @cached_property
    def dual_basis(self) -> Floats:
        """The matrix for which R @ `dual_basis` is the students' `along`."""
        return pseudo_inverse(self.teachers.T) @ self.teachers.tracked_vectors

    @cached_property
    def parameter_values(self) -> dict[str, Any]:
        """The rule's parameters as its functions read them: numbers, and arrays."""
        return {
            name: encode_setting(declared, self.settings[name])
            if declared.size is None
            else parse_sized_list(
                f"model.{name}", self.settings[name], declared.size, self.K, self.M
            )
            for name, declared in self.rule.parameters.items()
        }

    def get_snapshot(self, alpha: float) -> Model:
        """Return the model without schedules that has the values in force at `alpha`."""
        if not self.schedules:
            return self
        return self._build_snapshot(evaluate_schedules(self.schedules, alpha))

    @property
    def snapshots(self) -> Sequence[Model]:
        """Snapshots that cover the values of all schedules, on each of which checks are run."""
        return self._scheduled_snapshots if self.schedules else [self]

    @cached_property
    def _scheduled_snapshots(self) -> list[Model]:
        return [self._build_snapshot(values) for values in iterate_joint_values(self.schedules)]

    def _build_snapshot(self, values: Mapping[str, Any]) -> Model:
        """Return the model in which the scheduled keys have the constant `values`."""
        decoded = decode_settings(self.rule, values)
        explicit_settings = {**self.explicit_settings, **values, **decoded}
        settings = {**self.settings, **decoded}
        data = self.data.apply_scheduled_values(values)
        return Model(self.rule, explicit_settings, settings, self.teachers, data, {})


def build_model(
    rule: Rule, explicit_settings: Mapping[str, Any], template: Model | None = None
) -> Model:
    """Return the model of `rule` with `explicit_settings`, completed by defaults.

    Each value must already lie within its bounds, and may be a `Schedule`. Raise `SpecError` if the
    keys are inconsistent. If `template` is given, reuse its teachers and data: the two models must
    differ only in the rule's own parameters.
    """
    schedules = {
        name: value for name, value in explicit_settings.items() if isinstance(value, Schedule)
    }
    initial_values = evaluate_schedules(schedules, 0.0)
    settings = get_fixed_sizes(rule) | dict(explicit_settings) | initial_values
    settings |= decode_settings(rule, initial_values)
    data_settings = {
        key.removeprefix("data."): settings.pop(key)
        for key in explicit_settings
        if key.startswith("data.")
    }
    fill_in_defaults(rule, settings, schedules)
    teachers = template.teachers if template else get_teachers_class(rule).build(settings)
    distribution = template.data if template else build_data(data_settings, int(settings["M"]))
    model = Model(rule, dict(explicit_settings), settings, teachers, distribution, schedules)
    if not teachers.are_exchangeable and (model.has_drift or not model.data.is_standard_normal):
        key = next(key for key in data_settings if key != "drift" or model.has_drift)
        raise SpecError(
            f"data.{key}: needs committee teachers, and this rule has an ensemble; "
            "a teacher drawn at random for each pattern can be written as a cluster"
        )
    model.parameter_values  # noqa: B018 (raises for a list of the wrong length)
    return model


def count_overlaps(model: Model) -> int:
    """Return the number of entries of R and of one triangle of Q, in all blocks of the inputs."""
    K = model.K
    return model.data.block_count * (K * len(model.teachers.T) + K * (K + 1) // 2)
