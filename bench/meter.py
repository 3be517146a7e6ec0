"""Times a piece of work beside its baseline, and compares the ratio with a saved one."""

import time
from functools import cache

import numpy as np
import pytest

from bench import baselines

# Two runs on a quiet machine agree within a tenth, so a lower ratio is a regression.
MIN_RATIO_FRACTION = 0.75


def measure_seconds(function, *arguments, **options):
    """Return the wall time of one call of `function`."""
    start_time = time.perf_counter()
    function(*arguments, **options)
    return time.perf_counter() - start_time


@cache
def measure_pattern_cost(rule, N, K=1, M=1, L=1, work=1.5e7):
    """Return the baseline's seconds per pattern. For `ensemble`, M is the number of teachers."""
    rng = np.random.default_rng(0)
    J, B = rng.standard_normal((K, N)), rng.standard_normal((M, N))
    loops = {
        "ar": lambda n: baselines.ar_weights(J, B, 0.1, L, n, rng),
        "ensemble": lambda n: baselines.ensemble_weights(J[0], B, 0.1, 0.1, n, rng),
        "sgd": lambda n: baselines.sgd_weights(J, B, 0.5, n, rng),
    }
    return baselines.seconds_per_step(loops[rule], max(int(work / (N * L)), 2)) / L


@cache
def measure_bag_cost(K, M, L, work=1e7):
    """Return the baseline's seconds per sampled bag, where a million would take minutes."""
    rng, C = np.random.default_rng(0), 0.9 * np.eye(K + M) + 0.1
    bags = max(int(work / (L * (K + M))), 2)
    return baselines.seconds_per_step(
        lambda n: baselines.ar_flow_sample(C, K, 0.1, L, n, rng), bags
    )


flow_cost = cache(baselines.flow_cost)


class Meter:
    """Times one benchmark, and fails it if its ratio has fallen below that of a saved run."""

    def __init__(self, benchmark, saved_ratio):
        self._benchmark, self._saved_ratio = benchmark, saved_ratio
        self.is_untimed = benchmark.disabled

    def scale_work(self, full):
        """Return `full`, or a hundredth of it if the benchmarks only show that they run."""
        return full / 100 if self.is_untimed else full

    def measure_best(self, work, rounds=3, warm_up=False):
        """Return the least time of `work` over so many `rounds`, in seconds."""
        times = []
        if warm_up and not self.is_untimed:
            work()
        self._benchmark.pedantic(lambda: times.append(measure_seconds(work)), rounds=rounds)
        return min(times)

    def report(self, cost, baseline=None, **figures):
        """Record `baseline()` / `cost`, by default with `flow_cost`, and any further `figures`."""
        if self.is_untimed:
            return
        ratio = (baseline or flow_cost)() / cost
        kind = "baseline" if baseline else "flow_cost"
        self._benchmark.extra_info.update(ratio=ratio, against=kind, seconds=cost, **figures)
        if self._saved_ratio and ratio < MIN_RATIO_FRACTION * self._saved_ratio:
            pytest.fail(f"slower: the ratio is {ratio:.3g}, and was {self._saved_ratio:.3g}")
