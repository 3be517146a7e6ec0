"""Continuation of stable fixed points in a parameter, to the value at which the last vanishes."""

from collections.abc import Callable
from functools import partial

from fastar.analysis.bisection import Bracket, find_bracket
from fastar.analysis.roots import find_fixed_point, find_fixed_points, get_length_scale
from fastar.analysis.stability import count_unstable_modes
from fastar.analysis.subspace_flow import SubspaceFlow
from fastar.model.state import State
from fastar.numerics.arrays import Floats

_DIVERGENCE_FACTOR = 5.0  # a fixed point whose length grows by this near the fold is diverging


class FoldSearch:
    """Finds the parameter value at which the last stable fixed point vanishes.

    `create_flow(value)` returns the flow at that value. `classify_escape(value, state)` returns 1
    if the trajectory from `state` escapes, 0 if it converges, and else `UNKNOWN_OUTCOME`.
    """

    def __init__(
        self,
        create_flow: Callable[[float], SubspaceFlow],
        classify_escape: Callable[[float, State], float],
    ) -> None:
        self._create_flow, self._classify_escape = create_flow, classify_escape
        self._stable_points: dict[float, Floats] = {}  # by parameter value
        self._values_without_point: set[float] = set()  # where a global search found none
        self._failed_continuations: set[float] = set()  # where no global search has run yet

    def find_fold(self, low: float, high: float, tolerance: float) -> Bracket:
        """Return a `Bracket` in [`low`, `high`] with a stable fixed point at exactly one end."""
        for end in (low, high):
            self._search_globally(end)
        while True:
            bracket = find_bracket(self._classify_value, low, high, tolerance)
            unconfirmed = [
                end for end in (bracket.lower, bracket.upper) if end in self._failed_continuations
            ]
            if not unconfirmed or not self._search_globally(unconfirmed[0]):
                return self._refine_if_diverging(bracket, low, high, tolerance)
            self._failed_continuations.clear()  # another stable point persists beyond this one

    def _refine_if_diverging(
        self, bracket: Bracket, low: float, high: float, tolerance: float
    ) -> Bracket:
        """Return `bracket`, or one from trajectories if the fixed point is diverging at its end.

        A fixed point may vanish by moving to infinity. Root finding loses it too early, whereas a
        trajectory still converges to it.
        """
        if bracket.status != "ok":
            return bracket
        last_value = bracket.lower if bracket.below else bracket.upper
        flow = self._create_flow(last_value)
        others = [v for v in self._stable_points if v != last_value]
        length = flow.basis.compute_max_length(self._stable_points[last_value])
        nearest = sorted(others, key=lambda v: abs(v - last_value))
        # Compare with the nearest value that is over 1% away, or else with the most distant one.
        separated = [v for v in nearest if abs(v - last_value) > 0.01 * abs(last_value)]
        reference = separated[:1] or nearest[-1:]
        if not reference or length < _DIVERGENCE_FACTOR * flow.basis.compute_max_length(
            self._stable_points[reference[0]]
        ):
            return bracket
        ends = (last_value, high) if bracket.below else (low, last_value)
        # A projected flow has no trajectories.
        if flow.basis.name == "diagonal" and flow.model.K > 1:
            return Bracket("undecided", *ends, bracket.below, bracket.above)

        def classify_trajectory(value: float) -> float:
            return 1 - self._classify_escape(
                value, flow.basis.to_state(self._stable_points[last_value])
            )

        return find_bracket(classify_trajectory, *ends, tolerance)

    def _classify_value(self, value: float) -> float:
        """Return 1 if a stable fixed point is found at `value`, else 0."""
        if value not in {
            *self._stable_points,
            *self._values_without_point,
            *self._failed_continuations,
        }:
            self._continue_to(value)
        return float(value in self._stable_points)

    def _continue_to(self, value: float) -> None:
        """Search at `value`, starting from the nearest known stable point on each side."""
        below = [v for v in self._stable_points if v < value]
        above = [v for v in self._stable_points if v > value]
        nearest = sorted(below)[-1:] + sorted(above)[:1]
        flow, has_vanished = self._create_flow(value), bool(nearest)
        for known in nearest:
            point = find_fixed_point(flow, self._stable_points[known])
            if len(point) and self._record_if_stable(value, flow, point):
                return
            has_vanished &= len(point) == 0
        # If the point has only lost its stability, another one has usually gained it.
        if has_vanished and len(nearest) == 1:
            self._failed_continuations.add(value)
        else:
            self._search_globally(value)

    def _search_globally(self, value: float) -> bool:
        """Search at `value` from many initial guesses; return whether a stable point is known."""
        flow = self._create_flow(value)
        find_fixed_points(flow, should_stop=partial(self._record_if_stable, value, flow))
        self._failed_continuations.discard(value)
        if value not in self._stable_points:
            self._values_without_point.add(value)
        return value in self._stable_points

    def _record_if_stable(self, value: float, flow: SubspaceFlow, point: Floats) -> bool:
        """Record `point` for `value` if it is stable within the subspace; return whether it is."""
        length = get_length_scale(flow, point)
        (unstable_count,) = flow.journal.run_part(
            lambda: count_unstable_modes(flow.compute_jacobian(point, length))
        )
        if unstable_count:
            return False
        self._stable_points[value] = point
        return True
