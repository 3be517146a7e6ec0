"""The exact flow under a schedule of 50 pieces. The target is five times a constant, or 0.2."""

import numpy as np
import pytest

from bench.meter import measure_seconds
from bench.workloads import AR, SGD, run_spec

PIECES, END = 50, 1e4


@pytest.mark.parametrize("shape", ["steps", "linear"])
@pytest.mark.parametrize(("model", "name"), [(AR, "lam"), (SGD, "eta")], ids=["ar", "sgd"])
def test_fifty_pieces(meter, model, name, shape):
    constant = {"model": model, "start": {"R0": 0.1}, "alpha": {"end": END}, "theory": {}}
    entry = {
        "at": np.geomspace(1, 1 + END, PIECES, endpoint=False) - 1,
        "values": model[name] * (1 + 0.3 * np.sin(np.arange(PIECES))),
        "shape": shape,
    }
    scheduled = constant | {"schedule": {f"model.{name}": entry}}
    cost = meter.measure_best(lambda: run_spec(scheduled), rounds=10, warm_up=True)
    meter.report(cost, lambda: min(measure_seconds(run_spec, constant) for _ in range(10)))
