"""A result as tidy tables: selected datasets at selected α, or their means over the replicas."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from xarray import DataArray, Dataset, DataTree

from fastar.curves.matching import MatchedOverlaps, UnitMatcher, needs_matching
from fastar.curves.replicas import compute_complete_mean, count_replicas, has_started
from fastar.curves.results import describe_statuses, select_curves
from fastar.errors import FastarError
from fastar.numerics.arrays import Floats
from fastar.rules.names import get_error_name
from fastar.runner.storage.export import CsvTable
from fastar.runner.storage.layout import make_unique_name, split_into_hyperslabs

BATCH_CELL_COUNT = 2**20
ALPHA_TOLERANCE = 1e-5  # relative, so that the six digits that `fastar info` prints are enough

type AlphaRange = tuple[float, float]  # inclusive

# Rows run along the swept axes and these. Any other axis, such as `student`, makes columns.
_DEFAULT_ROW_AXES = ("replica", "alpha")
_ROW_AXES = {"fixed_points": ("point",), "flow_field": ("length", "eps_g")}
# Datasets on these axes are not exported: weights, and a flow field's points and separatrices.
_DEFAULT_EXCLUDED_AXES = ("input",)
_EXCLUDED_AXES = {"flow_field": ("point",)}


def make_tables(
    result: DataTree,
    names: Sequence[str],
    datasets: Collection[str] = (),
    spans: Sequence[AlphaRange] = (),
    mean: bool = False,
) -> dict[str, CsvTable]:
    """Return a table for each group of `result` in `names`, averaged over replicas if `mean`.

    `datasets` and `spans`, if given, select datasets and ranges of α. A group with nothing selected
    gets no table.
    """
    groups = {
        name: result[name]
        .to_dataset()
        .drop_dims(_EXCLUDED_AXES.get(name, _DEFAULT_EXCLUDED_AXES), errors="ignore")
        for name in names
    }
    if datasets:
        groups = _select_datasets(groups, datasets)
    if spans:
        groups = _select_alphas(groups, spans)
    return {name: _make_table(result, name, group, mean) for name, group in groups.items()}


def _select_datasets(groups: dict[str, Dataset], datasets: Collection[str]) -> dict[str, Dataset]:
    """Return `groups` with only `datasets` and `status`, which explains missing values."""
    known = dict.fromkeys(str(name) for group in groups.values() for name in group.data_vars)
    if unknown := [name for name in datasets if name not in known]:
        raise FastarError(f"there is no dataset {unknown[0]!r} to export, only {', '.join(known)}")
    return {
        name: group[list(dict.fromkeys([*selected, "status"]))]
        for name, group in groups.items()
        if (selected := [dataset for dataset in datasets if dataset in group.data_vars])
    }


def _select_alphas(groups: dict[str, Dataset], spans: Sequence[AlphaRange]) -> dict[str, Dataset]:
    """Return `groups` at the α within `spans`, omitting those that have none."""
    grids = {name: group.alpha.values for name, group in groups.items() if "alpha" in group.dims}
    if not grids:
        raise FastarError("cannot select α: none of these datasets depends on it")
    recorded = np.unique(np.concatenate(list(grids.values())))
    selected = np.concatenate([_find_alphas(recorded, span) for span in spans])
    return {
        name: groups[name].isel(alpha=indices)
        for name, grid in grids.items()
        if (indices := np.flatnonzero(np.isin(grid, selected))).size
    }


def _find_alphas(recorded: Floats, span: AlphaRange) -> Floats:
    """Return the `recorded` α in `span`, whose ends match within ALPHA_TOLERANCE."""
    nearest = recorded[np.abs(recorded[:, None] - np.minimum(span, recorded[-1])).argmin(axis=0)]
    low, high = np.where(np.isclose(span, nearest, ALPHA_TOLERANCE, 0), nearest, span)
    if not (alphas := recorded[(low <= recorded) & (recorded <= high)]).size:
        range_text = f"at α = {low:g}" if low == high else f"from α = {low:g} to {high:g}"
        raise FastarError(f"nothing was recorded {range_text}; the nearest α is {nearest[0]:g}")
    return alphas


def _make_table(result: DataTree, name: str, group: Dataset, mean: bool) -> CsvTable:
    """Return the table of `group`, a selection from `result[name]`, averaged if `mean`."""
    candidates = [*group.attrs["swept"].split(), *_ROW_AXES.get(name, _DEFAULT_ROW_AXES)]
    axes = [axis for axis in candidates if axis in group.dims]
    if not (mean and "replica" in axes):
        return CsvTable(axes, (part.load() for part in _split_rows(group, axes)))
    axes.remove("replica")
    full_group = result[name].to_dataset()
    if unit_datasets := [str(n) for n in group.data_vars if needs_matching(full_group, str(n))]:
        return CsvTable(axes, _average_matched_points(result, group, unit_datasets))
    return CsvTable(axes, (_average_replicas(part, {}).load() for part in _split_rows(group, axes)))


def _split_rows(group: Dataset, axes: Sequence[str]) -> Iterator[Dataset]:
    """Yield consecutive rows of `group` along `axes`, about CELLS_AT_ONCE cells at a time."""
    column_count = sum(
        math.prod(size for axis, size in field.sizes.items() if axis not in (*axes, "replica"))
        for field in group.data_vars.values()
    )
    shape = tuple(group.sizes[axis] for axis in axes)
    row_count, step = math.prod(shape), max(1, BATCH_CELL_COUNT // column_count)
    for start in range(0, row_count, step):
        for slices, _ in split_into_hyperslabs(shape, start, min(start + step, row_count)):
            yield group.isel(dict(zip(axes, slices, strict=True)))


def _average_replicas(part: Dataset, matched: Mapping[str, MatchedOverlaps | None]) -> Dataset:
    """Return each dataset's mean and standard error, where all replicas of `part` have a value.

    The means of the datasets in `matched` are taken from there.
    """
    replica_count, columns, used_count = count_replicas(part), dict[Any, Any](), 0
    for name, field in part.data_vars.items():
        error_name = make_unique_name(get_error_name(str(name)), part.variables)
        if name == "status":
            columns[make_unique_name("averaged", part.variables)] = replica_count
            columns[name] = _summarize_statuses(field)
        elif "replica" not in field.dims:
            columns[name] = field
        elif moments := matched.get(str(name)):
            template, used_count = field.isel(replica=0, drop=True), moments.used
            columns[name], columns[error_name] = (
                template.copy(data=values.reindex_like(template).values.reshape(template.shape))
                for values in (moments.mean, moments.spread / math.sqrt(used_count))
            )
        else:
            columns[name], spread = compute_complete_mean(part, str(name))
            columns[error_name] = spread / np.sqrt(replica_count)
    if matched:
        columns[make_unique_name("matched", part.variables)] = 0 * replica_count + used_count
    return Dataset(columns)


def _average_matched_points(
    result: DataTree, group: Dataset, unit_datasets: list[str]
) -> Iterator[Dataset]:
    """Yield the means of `group` point by point, with `unit_datasets` matched by ρ in `result`."""
    swept_axes = group.attrs["swept"].split()
    for indices in np.ndindex(*(group.sizes[axis] for axis in swept_axes)):
        point = dict(zip(swept_axes, indices, strict=True))
        part = group.isel({axis: [index] for axis, index in point.items()})
        matched: dict[str, MatchedOverlaps | None] = dict.fromkeys(unit_datasets)
        if has_started(part).any():
            matcher = UnitMatcher(select_curves(result, point))
            matched = {name: matcher.compute_mean(name) for name in unit_datasets}
        yield _average_replicas(part, matched).load()


def _summarize_statuses(status: DataArray) -> DataArray:
    """Return one text for the replicas at each point of `status`."""
    template = status.isel(replica=0, drop=True)
    points = status.transpose(..., "replica").values.reshape(template.size, -1)
    texts = ["; ".join(describe_statuses(replicas)) or "ok" for replicas in points]
    return template.copy(data=np.array(texts, object).reshape(template.shape))
