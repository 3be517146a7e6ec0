"""References to the real parameters of a model, which `[threshold]` and `[optimum]` vary."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from fastar.model.data import WEIGHTS_KEY, build_data
from fastar.model.model import Model, build_model
from fastar.model.schedule import Schedule, evaluate_schedules
from fastar.numerics.arrays import Floats


class ParameterRef(NamedTuple):
    """A numeric key of a model, or one entry of it."""

    key: str  # as in `Model.explicit_settings`
    indices: tuple[int, ...] = ()  # into a list. If empty, all entries get the same value.

    @property
    def path(self) -> str:
        """The key as `[sweep]` and `[schedule]` name it."""
        return self.key if "." in self.key else f"model.{self.key}"

    def __str__(self) -> str:
        return self.key + "".join(f"[{i}]" for i in self.indices)


def get_key_values(model: Model, key: str) -> Floats:
    """Return all entries of `key` in `model`, as a spec would list them."""
    if key in model.parameter_values:
        return np.array(model.parameter_values[key], float)
    if key in (WEIGHTS_KEY, "data.variances"):  # the model holds these rescaled
        return np.full(model.data.cluster_count, model.explicit_settings.get(key, 1.0), float)
    return np.array(getattr(model.data, key.removeprefix("data.")), float)


def replace_parameters(
    model: Model, values: Mapping[ParameterRef, Any], breakpoints: Floats | None = None
) -> Model:
    """Return a copy of `model` in which the referenced parameters have these `values`.

    With `breakpoints`, each value is an array with one entry for each of them, and the key becomes
    a step schedule.
    """
    segment_count = 1 if breakpoints is None else len(breakpoints)
    arrays = {
        key: get_key_values(model, key)[..., None].repeat(segment_count, axis=-1)
        for key, _ in values
    }
    for (key, indices), value in values.items():
        arrays[key][indices] = value
    settings = {
        key: numbers[..., 0].tolist()
        if breakpoints is None
        else Schedule(breakpoints, numbers.T.copy())
        for key, numbers in arrays.items()
    }
    settings = {**model.explicit_settings, **settings}
    if any(key.startswith("data.") for key in arrays):
        schedules = {key: value for key, value in settings.items() if isinstance(value, Schedule)}
        initial = settings | evaluate_schedules(schedules, 0.0)
        data = {
            key.removeprefix("data."): initial[key] for key in settings if key.startswith("data.")
        }
        model = replace(model, data=build_data(data, model.M))
    return build_model(model.rule, settings, template=model)
