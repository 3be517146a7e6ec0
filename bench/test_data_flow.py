"""The flow under `[data]`, beside that of plain inputs. A ratio of 0.67 is a cost of 1.5."""

import numpy as np
import pytest

import fastar
from bench.meter import measure_seconds
from bench.workloads import AR, SGD, run_spec

SPECTRUM = np.geomspace(1, 1e-6, 50)
POWER_LAW = {"spectrum": SPECTRUM.tolist(), "shares": np.sqrt(SPECTRUM).tolist()}
DATA = {
    "clusters": {"weights": [2, 1], "means": [[0.5, 0], [0, -1]], "variances": [1, 2]},
    "spikes": {"spikes": [2, 1]},
    "50 blocks": POWER_LAW,
}


def prepare_sampled_rates(model, data):
    """Return a function that evaluates the flow once, at a state in general position."""
    spec = {"model": model, "data": data, "theory": {"method": "monte-carlo"}}
    rates, Q, R = fastar.flow(spec, threads=1), [[1, 0.2], [0.2, 0.8]], [[0.5, 0.1], [-0.2, 0.3]]
    if "shares" in data:
        shares = np.divide(data["shares"], sum(data["shares"]))[:, None, None]
        Q, R = shares * Q, shares * R
    return lambda: rates(Q, R)


@pytest.mark.parametrize("data", DATA)
@pytest.mark.parametrize("model", [SGD, AR], ids=["sgd", "ar"])
def test_sampled_right_hand_side(meter, model, data):
    plain = prepare_sampled_rates(model, {})
    cost = meter.measure_best(prepare_sampled_rates(model, DATA[data]), rounds=5, warm_up=True)
    meter.report(cost, lambda: min(measure_seconds(plain) for _ in range(6)))


@pytest.mark.parametrize("noise", [0.0, 0.1])
def test_linear_unit_on_fifty_blocks(meter, noise):
    model = {"rule": "sgd", "activation": "linear", "eta": 1.0, "noise": noise}
    alpha = {"at": np.geomspace(1, 1e6, 7).tolist()}
    spec = {"model": model, "data": POWER_LAW, "start": {"Q0": 0.01}, "alpha": alpha, "theory": {}}
    meter.report(meter.measure_best(lambda: run_spec(spec), warm_up=True))
