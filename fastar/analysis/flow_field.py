"""The table `[flow_field]`: the diagonal subspace's flow in the plane of √Q and ε_g."""

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.integrate import solve_ivp

from fastar.analysis.base import Analysis, Journal
from fastar.analysis.basis import choose_basis
from fastar.analysis.roots import find_fixed_points, get_length_scale
from fastar.analysis.stability import StabilityAnalysis
from fastar.analysis.subspace_flow import (
    SubspaceFlow,
    compile_subspace_kernels,
    estimate_search_seconds,
)
from fastar.engines.measurement.exact_error import has_exact_error
from fastar.errors import SpecError
from fastar.model import Model
from fastar.model.state import Start
from fastar.numerics.arrays import Floats
from fastar.problem import Arrays, CostEstimate, ResultField

MAX_POINTS = 8
_VERTEX_COUNT = 100  # on each side of a saddle


class FlowField(Analysis):
    """Computes the velocity on a grid of `length` and `eps_g`, fixed points and separatrices."""

    def __init__(
        self,
        model: Model,
        start: Start,
        length: tuple[float, float] = (0.05, 1.5),
        eps_g: tuple[float, float] = (0.01, 0.5),
        points: int = 21,
        seed: int = 0,
        method: str = "auto",
        samples: int | None = None,
    ) -> None:
        super().__init__(model, method, samples, seed, "flow_field")
        if model.sphere:
            raise SpecError("flow_field: shows how √Q changes, which model.sphere holds fixed")
        self.basis = choose_basis([model], start, "diagonal", "flow_field")
        for name, entries in model.variable_slices.items():
            if self.basis.is_dynamic[entries].any():
                raise SpecError(
                    f"flow_field: shows only √Q and ε_g, and the rule also moves `{name}`"
                )
        # A plot has no error bars, so one repeat takes all the samples.
        self.averaging = self.averaging.replace_sample_count(
            samples or 4 * self.default_sample_count
        )
        self.repeat_count = 1
        self.length, self.eps_g = np.linspace(*length, points), np.linspace(*eps_g, points)
        self.expected_part_count = 32 + points

    def get_axes(self) -> dict[str, NDArray[Any]]:
        points, vertices = np.arange(MAX_POINTS), np.arange(2 * _VERTEX_COUNT + 1)
        return {"length": self.length, "eps_g": self.eps_g, "point": points, "vertex": vertices}

    def get_fields(self) -> dict[str, ResultField]:
        return {
            **dict.fromkeys(("d_length", "d_eps_g"), ResultField(("length", "eps_g"))),
            **dict.fromkeys(
                ("point_length", "point_eps_g", "point_unstable"), ResultField(("point",))
            ),
            **dict.fromkeys(
                ("separatrix_length", "separatrix_eps_g"), ResultField(("point", "vertex"))
            ),
            "status": ResultField((), str),
        }

    def estimate_cost(self) -> CostEstimate:
        node_count = len(self.length) ** 2
        seconds = estimate_search_seconds(self.averaging, self.basis) + node_count * (
            self.averaging.seconds_per_evaluation + 1e-4
        )
        return CostEstimate(seconds, 2**20 + 100 * node_count, 1)

    def compile_kernels(self) -> None:
        compile_subspace_kernels(self.averaging, self.basis)

    def solve(self, journal: Journal) -> Arrays:
        flow = SubspaceFlow(self.averaging, self.basis, journal)
        result = self.create_empty_result("ok")
        for i, length in enumerate(self.length):
            velocities = journal.run_part(partial(self._compute_velocities, flow, length))
            result["d_length"][i], result["d_eps_g"][i] = velocities.reshape(2, -1)
        stability = StabilityAnalysis([flow])
        for i, point in enumerate(stability.select_points(find_fixed_points(flow), MAX_POINTS)[0]):
            position = journal.run_part(partial(_to_plane, flow, point))
            result["point_length"][i], result["point_eps_g"][i] = position
            result["point_unstable"][i] = stability.compute_spectrum(point).unstable_count
            if result["point_unstable"][i] == 1:
                curve = journal.run_part(partial(self._trace_separatrix, flow, point))
                result["separatrix_length"][i], result["separatrix_eps_g"][i] = curve.reshape(2, -1)
        return result

    def _compute_velocities(self, flow: SubspaceFlow, length: float) -> Floats:
        """Return [d√Q/dα or dε_g/dα, ε_g] at `length`; NaN where no student has that ε_g.

        Bisection finds the angle for each ε_g, and a central difference along the flow the
        velocity.
        """
        low, high = np.zeros(len(self.eps_g)), np.full(len(self.eps_g), np.pi)
        for _ in range(48 if has_exact_error(self.model) else 16):  # ε_g grows with the angle
            angle = (low + high) / 2
            is_too_small = flow.measure_error(_build_points(flow, length, angle)) < self.eps_g
            low, high = np.where(is_too_small, angle, low), np.where(is_too_small, high, angle)
        velocities = np.full((len(angle), 2), np.nan)
        for j in np.flatnonzero((low > 0) & (high < np.pi)):
            point = _build_points(flow, length, angle[j])
            velocity = flow.compute_rates(point)
            scale = np.array([length * np.sin(angle[j]), point[1]])
            time = (1e-4 if has_exact_error(self.model) else 0.1) / (
                np.abs(velocity / scale).max() + 1e-300
            )
            after, before = (np.array(_to_plane(flow, point + t * velocity)) for t in (time, -time))
            velocities[j] = (after - before) / (2 * time)
        return velocities.T

    def _trace_separatrix(self, flow: SubspaceFlow, saddle: Floats) -> tuple[Floats, Floats]:
        """Return √Q and ε_g along the stable manifold of `saddle`, padded with NaN."""
        jacobian = flow.compute_jacobian(saddle, get_length_scale(flow, saddle))
        left, right = (self._trace_stable_branch(flow, saddle, jacobian, side) for side in (-1, 1))
        return _to_plane(flow, np.vstack([left[::-1], saddle, right]))

    def _trace_stable_branch(
        self, flow: SubspaceFlow, saddle: Floats, jacobian: Floats, side: int
    ) -> Floats:
        """Return vertices of one `side` (±1) of the stable manifold of `saddle`, padded with NaN.

        Integrate the flow backwards by arc length, in coordinates scaled by the saddle's length.
        """
        values, vectors = np.linalg.eig(jacobian)
        stable = vectors[:, values.real.argmin()].real
        length = flow.basis.compute_max_length(saddle)
        scales, root_K = length**flow.basis.length_powers, np.sqrt(self.model.K)
        plot_size = root_K * self.length[-1] / length
        point = saddle / scales + side * np.sign(stable[0]) * stable * 1e-4

        def compute_reverse_direction(_: float, point: Floats) -> Floats:
            velocity = np.nan_to_num(flow.compute_rates(point * scales) / scales)
            return -velocity / (np.linalg.norm(velocity) + 1e-300)

        integrate = partial(
            solve_ivp,
            compute_reverse_direction,
            method="RK23",
            rtol=max(flow.precision.root_tolerance, 1e-5),
        )
        curve, count, relative_step = np.full((_VERTEX_COUNT, 2), np.nan), 0, 0.04
        while count < _VERTEX_COUNT and relative_step > 1e-3:
            size = np.sqrt(point[0] ** 2 + root_K * point[1])
            arc_length = relative_step * size * (1 + size / plot_size)
            end = integrate((0, arc_length), point, first_step=arc_length).y[:, -1]
            if (
                size > 1.5 * plot_size
                or end[1] <= 0
                or np.linalg.norm(end - point) < 0.9 * arc_length
            ):
                relative_step /= 2  # near the edge of the plot, or of the feasible states
            else:
                point, curve[count], count = end, end * scales, count + 1
        return curve


def _build_points(flow: SubspaceFlow, length: float, angle: Floats) -> Floats:
    """Return the points at which every student has `length`, and `angle` to its teacher."""
    parts = [length * np.cos(angle), (length * np.sin(angle)) ** 2]
    return np.sqrt(flow.model.K) * np.stack(parts, axis=-1)


def _to_plane(flow: SubspaceFlow, points: Floats) -> tuple[Floats, Floats]:
    """Return √Q and ε_g at `points`."""
    return np.linalg.norm(
        flow.to_students(points).concatenate_blocks()[..., 0, :], axis=-1
    ), flow.measure_error(points)
