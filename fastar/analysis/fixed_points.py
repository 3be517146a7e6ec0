"""The table `[fixed_points]`."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastar.analysis.base import Analysis, Journal
from fastar.analysis.basis import choose_basis
from fastar.analysis.roots import (
    are_equivalent,
    find_fixed_point,
    find_fixed_points,
    get_length_scale,
)
from fastar.analysis.stability import StabilityAnalysis
from fastar.analysis.subspace_flow import (
    SubspaceFlow,
    compile_subspace_kernels,
    estimate_search_seconds,
)
from fastar.engines.flow.observables import compute_standard_error
from fastar.model import Model
from fastar.model.state import Start
from fastar.model.state.datasets import (
    compute_state_datasets,
    declare_state_datasets,
    get_state_axes,
)
from fastar.numerics.arrays import Floats
from fastar.problem import Arrays, CostEstimate, ResultField
from fastar.rules.names import get_error_name

MAX_POINTS = 16


class FixedPoints(Analysis):
    """Finds the fixed points in `subspace`, with their eigenvalues, ε_g and observables."""

    expected_part_count = 64

    def __init__(
        self,
        model: Model,
        start: Start,
        subspace: str | None = None,
        seed: int = 0,
        method: str = "auto",
        samples: int | None = None,
    ) -> None:
        super().__init__(model, method, samples, seed, "fixed_points")
        self.basis = choose_basis([model], start, subspace, "fixed_points.subspace")

    def get_axes(self) -> dict[str, NDArray[Any]]:
        modes = np.arange(
            sum(len(block.mode_indices) * count for block, count in self.basis.list_blocks())
        )
        return {"point": np.arange(MAX_POINTS), "mode": modes, **get_state_axes(self.model)}

    def get_fields(self) -> dict[str, ResultField]:
        names = "eps_g", *self.model.rule.observables
        return {
            **dict.fromkeys((*names, *map(get_error_name, names)), ResultField(("point",))),
            **declare_state_datasets(self.model, "point"),
            **dict.fromkeys(
                ("eigenvalues_real", "eigenvalues_imag"), ResultField(("point", "mode"))
            ),
            "unstable": ResultField(("point",)),
            "count": ResultField((), int),
            "subspace": ResultField((), str),
            "status": ResultField((), str),
        }

    def estimate_cost(self) -> CostEstimate:
        return CostEstimate(estimate_search_seconds(self.averaging, self.basis), 2**20, 1)

    def compile_kernels(self) -> None:
        compile_subspace_kernels(self.averaging, self.basis)

    def solve(self, journal: Journal) -> Arrays:
        flows = [
            SubspaceFlow(self.averaging, self.basis, journal, i) for i in range(self.repeat_count)
        ]
        stability = StabilityAnalysis(flows)
        selected, count = stability.select_points(find_fixed_points(flows[0]), MAX_POINTS)
        estimates = _estimate_points(flows, selected)
        count -= len(selected) - len(estimates)
        result = self.create_empty_result("ok" if count == len(estimates) else "more than listed")
        result |= {"count": np.array(count), "subspace": np.array(self.basis.name)}
        means = np.full((MAX_POINTS, self.basis.size), np.nan)
        names = "eps_g", *self.model.rule.observables
        for i, (mean, _, roots_by_flow) in enumerate(estimates):
            means[i] = mean
            spectrum = stability.compute_spectrum(
                np.array([roots_by_flow.get(flow, mean) for flow in flows])
            )
            result["unstable"][i] = spectrum.unstable_count
            result["eigenvalues_real"][i] = spectrum.eigenvalues.real
            result["eigenvalues_imag"][i] = spectrum.eigenvalues.imag
            if self.averaging.is_sampled and spectrum.signs.max() == 0:
                message = (
                    f"the largest eigenvalue of point {i} is 0 within its sampling error, so the "
                    "point may be unstable; more samples may decide it"
                )
                result |= {"status": np.array("undecided"), "message": np.array(message)}
            measured = journal.run_part(partial(self._measure_observables, roots_by_flow)).reshape(
                len(names), -1
            )
            for name, values in zip(names, measured, strict=True):
                result[name][i] = np.mean(values)
                if len(roots_by_flow) == self.repeat_count:  # else a repeat lacks the point
                    result[get_error_name(name)][i] = compute_standard_error(values)
        return result | compute_state_datasets(self.model, flows[0].to_students(means))

    def _measure_observables(self, points: dict[SubspaceFlow, Floats]) -> Floats:
        """Return [quantity, repeat]: ε_g and then each observable, at each repeat's point."""
        bounds = self.averaging.bound, *self.averaging.bound.observables.values()
        return np.array(
            [
                [flow.measure_error(point, bound) for flow, point in points.items()]
                for bound in bounds
            ]
        )


class _PointEstimate(NamedTuple):
    """One fixed point, estimated from all repeats of the flow."""

    mean: Floats
    spread: float  # the largest standard deviation of a coordinate, relative to its scale
    roots: dict[SubspaceFlow, Floats]  # for those repeats that have the point


def _estimate_points(flows: list[SubspaceFlow], points: list[Floats]) -> list[_PointEstimate]:
    """Refine the first repeat's `points` in all `flows`, and return those that stay distinct.

    Along a slow mode, sampling noise splits one fixed point into several roots. Their distance is
    then comparable to the spread between the repeats.
    """
    first_flow, estimates = flows[0], list[_PointEstimate]()
    for point in points:
        roots = [point, *(find_fixed_point(flow, point) for flow in flows[1:])]
        roots_by_flow = {flow: root for flow, root in zip(flows, roots, strict=True) if len(root)}
        mean = np.mean([*roots_by_flow.values()], 0)
        deviations = np.std([*roots_by_flow.values()], 0)
        spread = (
            deviations
            / first_flow.basis.compute_scales_at(mean, get_length_scale(first_flow, mean))
        ).max()
        if len(flows) == 1 or not any(
            are_equivalent(first_flow, mean, other.mean, spread + other.spread)
            for other in estimates
        ):
            estimates.append(_PointEstimate(mean, spread, roots_by_flow))
    return estimates
