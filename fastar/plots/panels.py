"""The choice of panels for one result, or for an overlay of several."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from xarray import DataArray, DataTree

from fastar.curves.results import (
    CURVE_GROUPS,
    ResultSweep,
    get_zipped_keys,
    list_learned_variables,
    list_observables,
    sample_indices,
)
from fastar.errors import FastarError
from fastar.plots.curves import draw_curves, draw_order_parameters, draw_quantity
from fastar.plots.exits import draw_exit_times, has_plateau_exits
from fastar.plots.flow import draw_fixed_points, draw_flow_field
from fastar.plots.optimum import draw_best_curve, draw_schedule, list_parameters
from fastar.plots.style import PALETTE
from fastar.plots.summaries import draw_final_error, draw_threshold, format_threshold_label
from fastar.plots.sweep_axes import format_point, is_long, is_numeric, rank_axes

MAX_PANELS = 9  # of one kind

type DrawFunction = Callable[..., None]  # takes `ax` and `result`, and optionally `label`, `color`

# For each analysis, its function and the number of swept keys that one panel can show.
_ANALYSES: dict[str, tuple[DrawFunction, int]] = {
    "flow_field": (draw_flow_field, 0),
    "fixed_points": (draw_fixed_points, 1),
    "threshold": (draw_threshold, 2),
}
_GROUPS = (*CURVE_GROUPS, *_ANALYSES, "optimum")


class Panel(NamedTuple):
    """One pair of axes in a figure."""

    draw: Callable[[Axes], None]
    kind: DrawFunction
    title: str = ""
    total_count: int = 1  # the panels of this kind that the whole sweep would need


class _OverlayLayer(NamedTuple):
    """One result in an overlay, with the groups that one kind of panel shows."""

    label: str
    colors: Sequence[str]
    result: DataTree
    sweep: ResultSweep


def choose_panels(result: DataTree) -> list[Panel]:
    """Return the panels of the default figure of `result`."""
    groups = ResultSweep.from_result(result, *_GROUPS).groups
    panels = list(_choose_curve_panels(result)) if groups.keys() & CURVE_GROUPS else []
    for name, (draw, key_count) in _ANALYSES.items():
        if name in groups:
            sweep = ResultSweep.from_result(result, name)
            panels += _make_panels(draw, result, sweep, rank_axes(sweep)[:key_count])
    if "optimum" in groups:
        sweep = ResultSweep.from_result(result, "optimum")
        axes = rank_axes(sweep)[:1]
        panels += _make_named_panels(list_parameters(result), draw_schedule, result, sweep, axes)
        panels += _make_panels(draw_best_curve, result, sweep, axes)
    return panels


def _choose_curve_panels(result: DataTree) -> Iterator[Panel]:
    """Yield the panels for the theory and the simulation of `result`."""
    sweep = ResultSweep.from_result(result, *CURVE_GROUPS)
    axes = rank_axes(sweep)
    long_axes = [axis for axis in axes if is_long(axis)]
    if not axes:
        for draw in draw_curves, draw_order_parameters:
            yield Panel(partial(draw, result=result), draw)
        yield from _make_named_panels(_list_quantities(sweep), draw_quantity, result, sweep, [])
    elif len(long_axes) > 1 and len(sweep.groups) > 1:  # each group needs its own heat map
        for other_group in reversed(CURVE_GROUPS):
            yield from _choose_curve_panels(result.drop_nodes(other_group))
    elif len(long_axes) > 1 or _has_single_alpha(sweep):
        yield from _make_panels(draw_final_error, result, sweep, axes[:2])
        names = list_observables(next(iter(sweep.groups.values())))
        yield from _make_named_panels(names, draw_final_error, result, sweep, axes[:2])
    else:
        color_axes = long_axes or list(sweep.axes.values())[-1:]
        yield from _make_panels(draw_curves, result, sweep, color_axes)
        if has_plateau_exits(sweep):
            yield Panel(partial(draw_exit_times, result=result), draw_exit_times)
        if long_axes and not long_axes[0].key.startswith(("alpha.", "simulation.end")):
            yield from _make_panels(draw_final_error, result, sweep, axes[:2])
        names = _list_quantities(sweep)
        yield from _make_named_panels(names, draw_quantity, result, sweep, color_axes)


def _make_panels(
    draw: DrawFunction, result: DataTree, sweep: ResultSweep, inner_axes: Sequence[DataArray]
) -> list[Panel]:
    """Return a panel of `draw` for `result` at each point of `sweep` outside `inner_axes`."""
    axes = sweep.axes
    outer_names = [name for name in axes if name not in [axis.name for axis in inner_axes]]
    return [
        Panel(
            partial(draw, result=result.isel(point)),
            draw,
            ", ".join(format_point(axes[name], index) for name, index in point.items()),
            sweep.count_points(outer_names),
        )
        for point in sweep.sample_points(outer_names, MAX_PANELS)
    ]


def _make_named_panels(
    names: list[str],
    draw: DrawFunction,
    result: DataTree,
    sweep: ResultSweep,
    inner_axes: Sequence[DataArray],
) -> list[Panel]:
    """Return the panels of `_make_panels` for each of `names`; together they count as one kind."""
    panels = [
        panel
        for name in names
        for panel in _make_panels(partial(draw, name=name), result, sweep, inner_axes)
    ]
    total_count = len(names) * panels[0].total_count if panels else 0
    return [panel._replace(kind=draw, total_count=total_count) for panel in panels[:MAX_PANELS]]


def _list_quantities(sweep: ResultSweep) -> list[str]:
    """Return the names of the observables and the learned variables in `sweep`."""
    groups = sweep.groups.values()
    return list(
        dict.fromkeys(chain(*map(list_observables, groups), *map(list_learned_variables, groups)))
    )


def _has_single_alpha(sweep: ResultSweep) -> bool:
    """Return whether each group of `sweep` records at most one positive α."""
    return all((group.alpha > 0).sum() <= 1 for group in sweep.groups.values())


def choose_overlay_panels(results: Mapping[str, DataTree]) -> list[Panel]:
    """Return the panels that compare `results`, which are keyed by their labels."""
    if not 0 < len(results) <= len(PALETTE):
        raise FastarError(f"a figure can show 1 to {len(PALETTE)} results, not {len(results)}")
    for result in results.values():
        ResultSweep.from_result(result, *_GROUPS)  # raises for anything but a whole result

    def make_layers(*groups: str) -> list[_OverlayLayer]:
        return [
            _OverlayLayer(label, [color], result, ResultSweep.from_result(result, *groups))
            for (label, result), color in zip(results.items(), PALETTE, strict=False)
            if any(group in result.children for group in groups)
        ]

    panels = list(_choose_curve_overlays(make_layers(*CURVE_GROUPS)))
    panels += _make_overlays(draw_flow_field, make_layers("flow_field"))
    fixed_points, thresholds = make_layers("fixed_points"), make_layers("threshold")
    panels += _make_overlays(draw_fixed_points, fixed_points, _find_shared_axis(fixed_points))
    for label in dict.fromkeys(format_threshold_label(layer.result) for layer in thresholds):
        layers = [layer for layer in thresholds if format_threshold_label(layer.result) == label]
        panels += _make_overlays(draw_threshold, layers, _find_shared_axis(layers))
    optima = make_layers("optimum")
    for name in dict.fromkeys(name for layer in optima for name in list_parameters(layer.result)):
        layers = [layer for layer in optima if name in list_parameters(layer.result)]
        panels += _make_overlays(partial(draw_schedule, name=name), layers)
    return panels + _make_overlays(draw_best_curve, optima)


def _choose_curve_overlays(layers: list[_OverlayLayer]) -> Iterator[Panel]:
    """Yield the panels that compare the theories and simulations of `layers`."""
    sweeps, x_name = [layer.sweep for layer in layers], _find_shared_axis(layers)
    counts = [sweep.count_points(list(sweep.axes)) for sweep in sweeps]
    if not any(sweep.axes for sweep in sweeps):
        yield from _make_overlays(draw_curves, layers)
        yield from _make_overlays(draw_order_parameters, layers)
        quantities = [_list_quantities(sweep) for sweep in sweeps]
        for name in list(dict.fromkeys(chain(*quantities)))[:MAX_PANELS]:
            pairs = zip(layers, quantities, strict=True)
            selected = [layer for layer, names in pairs if name in names]
            yield from _make_overlays(partial(draw_quantity, name=name), selected)
    elif x_name and any(is_long(s.axes[x_name]) or _has_single_alpha(s) for s in sweeps):
        yield from _make_overlays(draw_final_error, layers, x_name)
    elif sum(counts) <= len(PALETTE) and all(len(sweep.axes) <= 1 for sweep in sweeps):
        palettes = (part.tolist() for part in np.split(np.array(PALETTE), np.cumsum(counts)))
        recolored = [layer._replace(colors=next(palettes)) for layer in layers]
        yield Panel(partial(_draw_layers, draw_curves, recolored), draw_curves)
    else:
        yield from _make_overlays(draw_curves, layers)


def _find_shared_axis(layers: list[_OverlayLayer]) -> str | None:
    """Return the name of the best swept axis on which all `layers` have comparable positions."""
    for axis in rank_axes(layers[0].sweep) if layers else ():
        name = str(axis.name)
        axes = [layer.sweep.axes[name] for layer in layers if name in layer.sweep.axes]
        has_same_values = all(_list_value_keys(other) == _list_value_keys(axis) for other in axes)
        if len(axes) == len(layers) and (has_same_values or all(map(is_numeric, axes))):
            return name
    return None


def _make_overlays(
    draw: DrawFunction, layers: list[_OverlayLayer], x_name: str | None = None
) -> list[Panel]:
    """Return a panel of `draw` for each point of the axes of `layers` other than `x_name`."""
    titles: dict[str, dict[object, str]] = {}  # by axis and value, over all layers
    for layer in layers:
        for name, axis in layer.sweep.axes.items():
            if name != x_name:
                for index, value in enumerate(_list_value_keys(axis)):
                    titles.setdefault(name, {})[value] = format_point(axis, index)
    shape = [len(values) for values in titles.values()]
    panels, total_count = [], math.prod(shape)
    for flat_index in sample_indices(total_count, MAX_PANELS):
        indices = zip(titles, np.unravel_index(flat_index, shape), strict=True)
        point = {name: list(titles[name])[index] for name, index in indices}
        if selected := list(filter(None, (_select_layer(layer, point) for layer in layers))):
            title = ", ".join(titles[name][value] for name, value in point.items())
            panels.append(Panel(partial(_draw_layers, draw, selected), draw, title, total_count))
    return panels


def _select_layer(layer: _OverlayLayer, point: Mapping[str, object]) -> _OverlayLayer | None:
    """Return `layer` at the values in `point`, or None if it sweeps an axis without that value."""
    axes = {name: _list_value_keys(a) for name, a in layer.sweep.axes.items() if name in point}
    if any(point[name] not in values for name, values in axes.items()):
        return None
    indices = {name: values.index(point[name]) for name, values in axes.items()}
    return layer._replace(result=layer.result.isel(indices))


def _list_value_keys(axis: DataArray) -> list[object]:
    """Return a hashable key for each value of the swept `axis`, comparable between results.

    A list or matrix is stored as an index, so its key includes the whole swept list.
    """
    keys = get_zipped_keys(axis)
    lists = tuple(key.attrs.get("values") for key in keys)
    return [(row, lists) for row in zip(*(key.values.tolist() for key in keys), strict=True)]


def _draw_layers(draw: DrawFunction, layers: list[_OverlayLayer], ax: Axes) -> None:
    """Call `draw` on `ax` for each of `layers`."""
    for layer in layers:
        draw(ax, layer.result, label=layer.label, color=layer.colors)
