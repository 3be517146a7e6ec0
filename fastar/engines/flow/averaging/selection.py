"""Selects the averaging method for a model."""

from collections.abc import Iterable

from fastar.engines.flow.averaging.base import Averaging
from fastar.engines.flow.averaging.exact import FormulaAveraging, SignSumAveraging
from fastar.engines.flow.averaging.monte_carlo import MonteCarloAveraging
from fastar.errors import SpecError
from fastar.model import Model

_METHODS: tuple[type[Averaging], ...] = (FormulaAveraging, SignSumAveraging, MonteCarloAveraging)


def choose_averaging(
    model: Model, method: str, samples: int | None, seed: int, table: str
) -> Averaging:
    """Return the cheapest averaging of `model` whose name is `method`, or of any name for "auto".

    Raise a `SpecError` that names `table`.method if none supports the model.
    """
    classes = [cls for cls in _METHODS if cls is not SignSumAveraging or model.rule.signs]
    candidates = [cls(model, samples, seed) for cls in classes if method in (cls.name, "auto")]
    supported = [averaging for averaging in candidates if not averaging.get_unsupported_reason()]
    if not supported:
        reason = candidates[-1].get_unsupported_reason()
        raise SpecError(
            f"{table}.method: there is no {method} flow: {reason}; use {MonteCarloAveraging.name!r}"
        )
    return min(
        supported,
        key=lambda averaging: averaging.evaluations_per_log_time * averaging.seconds_per_evaluation,
    )


def select_most_general_model(models: Iterable[Model], method: str, table: str) -> Model:
    """Return the first of `models` that needs sampling, or else the first. Its method suits all."""
    return max(models, key=lambda model: choose_averaging(model, method, None, 0, table).is_sampled)
