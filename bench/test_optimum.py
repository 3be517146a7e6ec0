"""`[optimum]` on one thread. The targets are 5 and 10 `flow_cost()`, so ratios of 0.2 and 0.1."""

from bench.workloads import AR, SGD, run_spec

CONSTANT = {
    "model": AR,
    "start": {"R0": 0.1},
    "optimum": {"parameter": "lam", "between": [0.03, 0.2], "alpha": 1e4},
}
# The schedule has to leave the plateau, and then to anneal.
PIECES = {
    "model": SGD | {"noise": 0.1},
    "start": {"Q0": [[0.3, 0], [0, 0.5]], "R0": [[0.1, 0], [0, 0.05]]},
    "optimum": {"parameter": "eta", "between": [0, 4], "alpha": 200, "pieces": 50},
}


def test_the_best_constant(meter):
    meter.report(meter.measure_best(lambda: run_spec(CONSTANT), warm_up=True))


def test_fifty_pieces(meter):
    meter.report(meter.measure_best(lambda: run_spec(PIECES), rounds=2, warm_up=True))
