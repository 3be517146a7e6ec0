"""What running and storing add to the kernels' time."""

import subprocess
import sys
import time
from contextlib import contextmanager

import pytest
import tomli_w
from numba.extending import is_jitted

import fastar
from bench.meter import measure_seconds
from fastar.engines.flow import state_space
from fastar.engines.flow.averaging.base import specialize_kernel
from fastar.engines.measurement import exact_error
from fastar.engines.simulation.overlap_space import OverlapSpace
from fastar.engines.simulation.overlap_space import engine as overlap_engine
from fastar.model.state import datasets, state
from fastar.runner.execution.plan import RunPlan
from fastar.runner.execution.runner import run_to_file
from fastar.runner.execution.supervisor import CHECKPOINT_SECONDS, Supervisor
from fastar.runner.execution.thread_pool import TaskRunner, ThreadScheduler
from fastar.runner.spec import load_spec
from fastar.runner.storage.checkpoint import Checkpoint

COMMITTEE = {"model": {"rule": "ar", "K": 2, "M": 2, "L": 3, "lam": 0.1}, "start": {"R0": 0.1}}
SWEEPS = {
    "exact trajectories": {"alpha": {"end": 1e12}, "theory": {}},
    "small simulations": {"alpha": {"end": 100}, "simulation": {"N": 300, "replicas": 5}},
}
KERNEL_MODULES = [state_space, overlap_engine, state, exact_error, datasets]
# Through a small process, since a child's peak starts at that of its parent.
PEAK_MEMORY = """
import resource, subprocess, sys
subprocess.check_call(sys.argv[1:])
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def build_sweep(points, **tables):
    return COMMITTEE | tables | {"sweep": {"model.lam": {"from": 0.07, "to": 0.2, "count": points}}}


@contextmanager
def time_kernels(monkeypatch):
    """Yield a list of the times of the calls to compiled code."""
    times = []

    def wrap_with_timer(kernel):
        return lambda *arguments: times.append(measure_seconds(kernel, *arguments))

    with monkeypatch.context() as patch:
        for module in KERNEL_MODULES:
            for name, value in list(vars(module).items()):
                if is_jitted(value):
                    patch.setattr(module, name, wrap_with_timer(value))
        patch.setattr(OverlapSpace, "kernel", staticmethod(wrap_with_timer(OverlapSpace.kernel)))
        patch.setattr(
            "fastar.engines.flow.trajectory.specialize_kernel",
            lambda *arguments: wrap_with_timer(specialize_kernel(*arguments)),
        )
        yield times


@pytest.mark.parametrize("output", ["memory", "file"])
@pytest.mark.parametrize("name", SWEEPS)
def test_a_sweep_of_many_small_points(meter, monkeypatch, tmp_path, name, output):
    """Targets: at least 80% of the time in kernels; two threads at least 1.8 times one."""
    spec = build_sweep(10 if meter.is_untimed else 1000, **SWEEPS[name])
    out = tmp_path / "sweep.h5" if output == "file" else None

    def run(threads):
        result = fastar.run(spec, out, threads, overwrite=True)
        assert all((group["status"] == "ok").all() for group in result.children.values())

    run(threads=1)
    with time_kernels(monkeypatch) as kernels:
        total = measure_seconds(run, threads=1)
    one = meter.measure_best(lambda: run(threads=1), rounds=2)
    two = min(measure_seconds(run, threads=2) for _ in range(2))
    meter.report(one, share_in_kernels=sum(kernels) / total, two_threads=one / two)


@pytest.mark.parametrize("N", [1000, 100_000])
def test_checkpointing(meter, tmp_path, monkeypatch, N):
    """Target: under 2% of a run. Saves are timed at a short interval and scaled to the default."""
    patterns, interval = (1e6 if meter.is_untimed else 2e8) / N, 0.05
    simulation = {"N": N, "replicas": 8, "method": "weights"}
    spec = COMMITTEE | {
        "alpha": {"end": patterns / N, "step": patterns / N / 1000},
        "simulation": simulation,
    }
    plan, spent = RunPlan(load_spec(spec)), []

    def time_method(owner, name):
        method, times = getattr(owner, name), []
        spent.append(times)

        def wrap_with_timer(*arguments):
            start_time = time.perf_counter()
            value = method(*arguments)
            times.append(time.perf_counter() - start_time)
            return value

        monkeypatch.setattr(owner, name, wrap_with_timer)

    time_method(TaskRunner, "create_record")  # which also finds the outputs so far, for readers
    time_method(Checkpoint, "__setitem__")
    time_method(Checkpoint, "commit")
    out = tmp_path / "run.h5"
    elapsed = meter.measure_best(
        lambda: run_to_file(plan, out, ThreadScheduler(1), Supervisor(interval), True), rounds=1
    )
    worst_save = sum(map(max, spent))
    meter.report(elapsed, worst_save=worst_save, share=worst_save / CHECKPOINT_SECONDS)


EXPORTS = {"whole": [], "means": ["--mean"], "one curve": ["--datasets", "eps_g"]}


@pytest.mark.parametrize("K", [1, 2, 8])
def test_export(meter, tmp_path, K):
    """Targets: 1 GB in at most 30 s, in memory that does not follow the file."""
    row_bytes, outputs = 8 * (1 + 3 * K * K), 1000
    replicas = 2 if meter.is_untimed else round(1e9 / (row_bytes * outputs))
    spec = {
        "model": {"rule": "sgd", "K": K, "M": K, "eta": 0.5},
        "alpha": {"end": 10, "step": 10 / outputs},
        "simulation": {"N": 100, "replicas": replicas},
    }
    gigabytes, figures = measure_cli_run(tmp_path, spec)[1] / 1e9, {}

    def export(name):
        memory = measure_peak_memory(
            tmp_path, "export", "spec.h5", "-o", "spec.csv", *EXPORTS[name]
        )
        figures[f"{name}, memory_bytes"] = memory

    elapsed = meter.measure_best(lambda: export("whole"), rounds=1)
    for name in list(EXPORTS)[1:]:
        figures[f"{name}, seconds"] = measure_seconds(export, name)
    for path in tmp_path.iterdir():  # pytest would keep them
        path.unlink()
    meter.report(elapsed, seconds_per_gigabyte=elapsed / gigabytes, **figures)


def measure_peak_memory(directory, *arguments):
    """Return the peak memory of the command `fastar` with these `arguments`, in bytes."""
    command = [sys.executable, "-m", "fastar", *arguments]
    output = subprocess.check_output([sys.executable, "-c", PEAK_MEMORY, *command], cwd=directory)
    return int(output.split()[-1]) * 1024


def measure_cli_run(directory, spec):
    """Return the peak memory and the file size of `fastar run`, in bytes."""
    (directory / "spec.toml").write_text(tomli_w.dumps(spec))
    memory = measure_peak_memory(directory, "run", "spec.toml", "--overwrite", "--threads", "1")
    return memory, (directory / "spec.h5").stat().st_size


@pytest.mark.parametrize("dimension", ["points", "replicas", "outputs"])
def test_scaling_by_ten(meter, tmp_path, dimension):
    """Targets: at most about ten times the time and the file; memory that does not follow it."""

    def spec(factor):
        base = (2, 16, 10) if meter.is_untimed else (8, 320, 200)
        sizes = dict(zip(("points", "replicas", "outputs"), base, strict=True))
        sizes[dimension] *= factor
        alpha = {"end": 60, "step": 60 / sizes["outputs"]}
        return build_sweep(
            sizes["points"], alpha=alpha, simulation={"N": 100, "replicas": sizes["replicas"]}
        )

    fastar.run(build_sweep(2, alpha={"end": 1}, simulation={"N": 100}))  # compiles
    small, large = [], []
    small_seconds = measure_seconds(lambda: small.extend(measure_cli_run(tmp_path, spec(1))))
    large_seconds = meter.measure_best(
        lambda: large.extend(measure_cli_run(tmp_path, spec(10))), rounds=1
    )
    meter.report(
        large_seconds,
        time_ratio=large_seconds / small_seconds,
        file_ratio=large[1] / small[1],
        file_bytes=large[1],
        memory_bytes=large[0],
        memory_ratio=large[0] / small[0],
    )
