"""The exact flow of a rule that reads only signs. The target is a quarter of `flow_cost()`."""

from bench.workloads import AR, run_spec


def test_a_trajectory_by_signs(meter):
    model = AR | {"lam": 0.3, "signal": "average"}
    spec = {"model": model, "start": {"R0": 0.1}, "alpha": {"end": 1e12}}
    meter.report(
        meter.measure_best(lambda: run_spec(spec | {"theory": {"method": "exact"}}), warm_up=True)
    )
