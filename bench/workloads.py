"""The work that the benchmarks time, always through the public interface."""

import subprocess
import sys
from functools import partial

import tomli_w

import fastar
from bench.meter import measure_pattern_cost
from fastar.runner.execution.plan import RunPlan
from fastar.runner.spec import load_spec

AR = {"rule": "ar", "K": 2, "M": 2, "L": 3, "lam": 0.1}
ENSEMBLE = {"rule": "ensemble", "teachers": 2, "R_B": 0.7, "eta": 0.1, "kappa": 0.1}
SGD = {"rule": "sgd", "K": 2, "M": 2, "eta": 0.5}
MODELS = {"ar": AR, "ensemble": ENSEMBLE, "sgd": SGD}


def run_spec(spec, threads=1):
    """Return the result of `spec`, in which every status must be `ok`."""
    result = fastar.run(spec, threads=threads)
    assert all((group["status"] == "ok").all() for group in result.children.values())
    return result


def run_cli(*arguments, **options):
    """Return the output of the command `fastar` with these `arguments`."""
    argv = [sys.executable, "-m", "fastar", *map(str, arguments)]
    return subprocess.check_output(argv, text=True, **options)


def run_spec_by_cli(spec, directory):
    (directory / "spec.toml").write_text(tomli_w.dumps(spec))
    run_cli("run", "spec.toml", "--overwrite", "--threads", 1, cwd=directory)


def build_simulation_spec(model, seconds, **options):
    """Return a spec that learns for about `seconds`, and its patterns over all replicas."""
    N, L = options["N"], model.get("L", 1)

    def build_spec(bags):
        alpha = {"at": [bags * L / N]}
        return {"model": model, "start": {"R0": 0.1}, "alpha": alpha, "simulation": options}

    per_bag = RunPlan(load_spec(build_spec(10**9))).point_tasks[0].seconds / 10**9
    bags = max(round(seconds / per_bag), 1)
    return build_spec(bags), bags * L * options.get("replicas", 1)


def get_baseline(model, N):
    """Return the function that measures the baseline's time per pattern of `model`."""
    M = model.get("M", model.get("teachers"))
    return partial(measure_pattern_cost, model["rule"], N, model.get("K", 1), M, model.get("L", 1))
