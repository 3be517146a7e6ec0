"""The parameters that an optimisation varies, their bounds and their pieces."""

from typing import NamedTuple

import numpy as np

from fastar.model import Model
from fastar.model.parameter_refs import ParameterRef, replace_parameters
from fastar.numerics.arrays import Floats

_MAX_LINEAR_ALPHA = 1000.0  # up to this final α, the default spacing is linear


class ControlSpace(NamedTuple):
    """The space of piecewise constant controls. A point in it is `values[parameter, piece]`."""

    parameters: tuple[ParameterRef, ...]
    low: Floats  # [parameter, 1]
    high: Floats
    at: Floats  # the α at which each piece starts

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.parameters), len(self.at)

    def to_single_piece(self) -> ControlSpace:
        """Return the same space with one piece, in which the parameters are constants."""
        return self._replace(at=np.zeros(1))

    def compute_midpoints(self) -> Floats:
        """Return the values at the middle of each parameter's range."""
        return np.full(self.shape, (self.low + self.high) / 2)

    def is_on_bound(self, values: Floats) -> np.ndarray:
        """Return which of `values` equal a bound of their range."""
        return (values == self.low) | (values == self.high)

    def apply_values(self, model: Model, values: Floats) -> Model:
        """Return `model` with `values`. One piece gets no schedule, so the flow is autonomous."""
        return replace_parameters(
            model, self._map_parameters(values), self.at if len(self.at) > 1 else None
        )

    def _map_parameters(self, values: Floats) -> dict[ParameterRef, Floats]:
        return dict(zip(self.parameters, values, strict=True))

    def format_values(self, values: Floats) -> str:
        """Return each parameter's name and the range of its `values`, for an error message."""
        return ", ".join(
            f"{parameter} = {row.min():g}" + f" to {row.max():g}" * bool(np.ptp(row))
            for parameter, row in zip(self.parameters, values, strict=True)
        )

    def format_toml(self, model: Model, values: Floats) -> list[str]:
        """Return each parameter's line for a `[schedule]` table.

        The values are not rounded, since the objective may be discontinuous next to them.
        """
        schedules = replace_parameters(model, self._map_parameters(values), self.at).schedules
        at = self.at.tolist()
        return [
            f'"{ref.path}" = {{ at = {at}, values = {schedules[ref.key].values.tolist()} }}'
            for ref in self.parameters
        ]


def compute_piece_starts(piece_count: int, alpha: float, spacing: str | None) -> Floats:
    """Return the starts of `piece_count` pieces up to `alpha`, evenly spaced in α or ln(1 + α)."""
    if spacing == "linear" or (spacing is None and alpha <= _MAX_LINEAR_ALPHA):
        starts = np.linspace(0, alpha, piece_count, endpoint=False)
    else:
        starts = np.expm1(np.linspace(0, np.log1p(alpha), piece_count, endpoint=False))
    return np.array([float(f"{start:.6g}") for start in starts])
