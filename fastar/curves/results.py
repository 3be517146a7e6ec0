"""The structure of a result: the points of its sweep, its statuses and its rule's datasets."""

import math
import tomllib
from collections import Counter
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from xarray import DataArray, Dataset, DataTree

from fastar.errors import FastarError
from fastar.rules.names import RESERVED_DATASET_NAMES, get_error_name
from fastar.runner.storage.layout import PENDING, UNFINISHED, parse_swept_values

CURVE_GROUPS = ("theory", "simulation")

_STATE_AXES = ("replica", "alpha", "point")  # with the swept axes, they index one state
_MAX_LIST_CHARACTERS = 24  # so that a swept list fits in a legend

type PointIndex = dict[str, int]  # an index on each of some swept axes


@dataclass(frozen=True)
class ResultSweep:
    """Groups of a result, indexed together although they may depend on different swept keys.

    Datasets are loaded lazily.
    """

    groups: dict[str, Dataset]

    @classmethod
    def from_result(cls, result: DataTree, *names: str) -> Self:
        """Return those groups in `names` that `result` has, without swept axes of size 1."""
        if not isinstance(result, DataTree) or not result.children:
            raise FastarError("expected a whole result, as `fastar.run` and `fastar.load` return")
        groups = {name: result.children[name].to_dataset() for name in names if name in result}
        if not groups:
            raise FastarError(
                f"the result has no {' or '.join(names)}; it has {', '.join(result.children)}"
            )
        sweep = cls(groups)
        return sweep.select_point({name: 0 for name, axis in sweep.axes.items() if axis.size == 1})

    @property
    def axes(self) -> dict[str, DataArray]:
        """The swept axes by name, in the order of the group that has most of them."""
        axes_by_group = [
            {str(name): group[name] for name in group.indexes if "key" in group[name].attrs}
            for group in self.groups.values()
        ]
        axes_by_group.sort(key=len, reverse=True)
        return {name: axis for axes in axes_by_group for name, axis in axes.items()}

    def select_point(self, point: PointIndex) -> Self:
        """Return the groups at `point`. Swept axes that it does not index are kept."""
        groups = self.groups.items()
        return type(self)({name: g.isel(point, missing_dims="ignore") for name, g in groups})

    def count_points(self, axis_names: list[str]) -> int:
        """Return the size of the product of the axes in `axis_names`."""
        return math.prod(self.axes[name].size for name in axis_names)

    def sample_points(self, axis_names: list[str], max_count: int) -> list[PointIndex]:
        """Return at most `max_count` evenly spaced points of the product of `axis_names`."""
        shape = [self.axes[name].size for name in axis_names]
        return [
            dict(zip(axis_names, map(int, np.unravel_index(index, shape)), strict=True))
            for index in sample_indices(math.prod(shape), max_count)
        ]


def select_curves(result: DataTree, point: PointIndex) -> DataTree:
    """Return the curve groups of `result` at `point`, and at index 0 of any other swept axis."""
    sweep = ResultSweep.from_result(result, *CURVE_GROUPS)
    groups = sweep.select_point(dict.fromkeys(sweep.axes, 0) | point).groups
    return DataTree.from_dict({"/": Dataset(attrs=result.attrs), **groups})


def sample_indices(size: int, max_count: int) -> list[int]:
    """Return at most `max_count` evenly spaced indices from 0 to `size` − 1 inclusive."""
    return np.linspace(0, size - 1, min(size, max_count)).round().astype(int).tolist()


def parse_spec(result: DataTree) -> dict[str, Any]:
    """Return the tables of the spec that `result` records."""
    return tomllib.loads(result.attrs.get("spec", ""))


def get_zipped_keys(axis: DataArray) -> list[DataArray]:
    """Return the swept `axis`, followed by the coordinates of the keys swept together with it."""
    others = (key for name, key in axis.coords.items() if name != axis.name)
    return [axis, *(key for key in others if key.dims == axis.dims)]


def format_swept_value(axis: DataArray, index: int) -> str:
    """Return the value of `axis` at `index` as text, or "#index" for a long list or matrix."""
    value = axis.values[index]
    if "values" in axis.attrs:
        return _format_swept_lists(axis.attrs["values"])[value]
    return f"{value:g}" if isinstance(value, float) else str(value)


@lru_cache(maxsize=8)
def _format_swept_lists(attribute: str) -> list[str]:
    """Return a label for each value in an axis's `values` `attribute`."""

    def format_value(value: Any) -> str:
        is_list = isinstance(value, list)
        return f"[{', '.join(map(format_value, value))}]" if is_list else f"{value:g}"

    labels = [format_value(value) for value in parse_swept_values(attribute)]
    is_short = max(map(len, labels)) <= _MAX_LIST_CHARACTERS
    return labels if is_short else [f"#{index}" for index in range(len(labels))]


def is_finished(group: Dataset) -> bool:
    """Return whether no point or replica of `group` is pending or unfinished."""
    return not group.status.isin([PENDING, UNFINISHED]).any()


def describe_statuses(statuses: NDArray[Any]) -> list[str]:
    """Return a text for each of `statuses` other than `ok`, with its count if there are several."""
    counts = Counter(statuses.flat)
    del counts[""]  # the padding of a sweep
    if (total := counts.total()) == 1:
        return [status for status in counts if status != "ok"]
    return [f"{n:,} of {total:,} {status}" for status, n in counts.items() if status != "ok"]


def is_projected(fixed_points: Dataset) -> bool:
    """Return whether any stability in `fixed_points` holds only within the diagonal projection."""
    return bool((fixed_points.subspace == "diagonal").any())


def describe_threshold_sides(threshold: Dataset) -> dict[str, str]:
    """Return the known outcomes "below" and "above" `threshold`, joined over its points."""
    outcomes = {
        side: " or ".join(dict.fromkeys(filter(None, threshold[side].values.flat)))
        for side in ("below", "above")
        if side in threshold
    }
    return {side: outcome for side, outcome in outcomes.items() if outcome}


def list_observables(group: Dataset) -> list[str]:
    """Return the names of the rule's observables in `group`."""
    return [name for name in _list_rule_datasets(group) if not _has_entry_axis(group, name)]


def list_variables(group: Dataset) -> list[str]:
    """Return the names of the rule's variables in `group`."""
    return [name for name in _list_rule_datasets(group) if _has_entry_axis(group, name)]


def list_learned_variables(group: Dataset) -> list[str]:
    """Return the names of the variables in `group` that change with α in its first replica."""
    first_replica = group.isel(replica=0, missing_dims="ignore")
    return [
        name
        for name in list_variables(group)
        if (first_replica[name].max("alpha") > first_replica[name].min("alpha")).any()
    ]


def _list_rule_datasets(group: Dataset) -> list[str]:
    """Return the names of the datasets that the rule added to `group`, without their errors."""
    names = [str(name) for name in group.data_vars if name not in RESERVED_DATASET_NAMES]
    return [name for name in names if name not in map(get_error_name, names)]


def _has_entry_axis(group: Dataset, name: str) -> bool:
    """Return whether the dataset `name` of `group` is a vector for each state."""
    axes = group[name].dims
    return any(axis not in _STATE_AXES and "key" not in group[axis].attrs for axis in axes)
