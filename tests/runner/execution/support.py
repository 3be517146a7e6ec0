"""Specs, command-line helpers and comparisons for the tests that run a spec."""

import ctypes
import os
import resource
import subprocess
import sys
import time
from contextlib import chdir, contextmanager
from importlib.util import find_spec
from pathlib import Path

import h5py
import numpy as np
import pytest
import tomli_w
from typer.testing import CliRunner

from fastar.cli import app
from fastar.runner.storage.checkpoint import Checkpoint
from fastar.runner.storage.reader import read_values

FASTAR_COMMAND = [sys.executable, "-m", "fastar"]
MPIEXEC = str(Path(sys.executable).with_name("mpiexec"))
requires_mpi = pytest.mark.skipif(
    not (find_spec("mpi4py") and Path(MPIEXEC).exists()), reason="needs mpi4py and mpich"
)

SMALL_SPEC = {
    "model": {"rule": "ar", "K": 2, "M": 2, "L": 3, "lam": 0.1},
    "start": {"R0": 0.1},
    "alpha": {"at": [0, 1, 10]},
    "theory": {},
    "simulation": {"N": 40, "replicas": 3},
}

# Hebbian learning whose step is NaN once α exceeds `fuse`. Stored results record this rule.
HEBB_SOURCE = """
import math

from fastar import Parameter, Rule
from fastar.toolkit import angle, sgn


def step(x, y, p, f):
    f[0] = math.nan if p.alpha > p.fuse else p.eta * sgn(y[0])


def error(x, y, p):
    return 1.0 if sgn(x[0]) != sgn(y[0]) else 0.0


def eps_g(J, B, p):
    return angle(J[0], B[0]) / math.pi


parameters = {"eta": Parameter(1.0, above=0), "fuse": Parameter(1e30)}
hebb = Rule(step, error=error, eps_g=eps_g, parameters=parameters, fixed={"K": 1, "M": 1, "L": 1})
"""


def override_spec(spec, **tables):
    """Return `spec` with the keys of `tables` merged in. A table given as None is removed."""
    merged = spec | {
        name: spec.get(name, {}) | table if isinstance(table, dict) else table
        for name, table in tables.items()
    }
    return {name: table for name, table in merged.items() if table is not None}


def write_spec(directory, spec, name="spec.toml"):
    """Write `spec` as TOML to the file `name` in `directory`, and return its path."""
    (directory / name).write_text(tomli_w.dumps(spec), "utf-8")
    return directory / name


def invoke_cli(directory, *arguments):
    """Run `fastar` in this process, in `directory`. An uncaught exception fails the test."""
    with chdir(directory):
        return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def launch_cli(directory, *arguments, command=FASTAR_COMMAND, **options):
    """Start `command` in `directory`, and return the process. `options` are those of `Popen`."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen([*command, *map(str, arguments)], cwd=directory, **pipes, **options)


def run_python(code, command=(), **variables):
    """Run `code` under `command` with the environment `variables`, and return its stdout."""
    command = [*command, sys.executable, "-c", code]
    return subprocess.check_output(command, env=os.environ | variables, text=True, timeout=300)


def patch_command(code):
    """Return the command line of a `fastar` that executes `code` first."""
    return [sys.executable, "-c", f"{code}\nfrom fastar.cli import app\napp()"]


def wait_for_exit(process):
    """Return the exit status and the output of `process`, which must contain no traceback."""
    try:
        output = process.communicate(timeout=300)[0]
    finally:
        process.kill()
    assert "Traceback" not in output, output
    return process.returncode, output


def wait_for_new_work(process, checkpoint):
    """Return once `process` has saved new progress to the file `checkpoint`, or has exited."""

    def read_progress():
        return Checkpoint(checkpoint).get_progress()

    before = read_progress()
    while process.poll() is None and read_progress() in (before, {}):
        time.sleep(0.01)


def assert_refused(directory, *arguments):
    """Assert that the command exits with status 2 and changes no file, and return its output."""
    before = {path: path.read_bytes() for path in directory.iterdir()}
    result = invoke_cli(directory, *arguments)
    assert result.exit_code == 2
    assert {path: path.read_bytes() for path in directory.iterdir()} == before
    return result.output


@contextmanager
def limit_file_size(max_bytes):
    """Simulate a full disk, by limiting the files of this process to `max_bytes`."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def enforce_file_permissions():
    """Make file permissions apply to this process even if it is root. Use as `preexec_fn`."""
    if os.geteuid() == 0:
        drop_capability, override_permissions = 24, 1
        assert ctypes.CDLL(None).prctl(drop_capability, override_permissions) == 0


def read_all_datasets(path):
    """Return the values of every dataset in the result at `path`, by name."""
    with h5py.File(path) as file:
        return {data.name: read_values(data) for group in file.values() for data in group.values()}


def assert_same_bits(path, expected_path):
    """Assert that the two results have the same datasets, with identical types and values."""
    actual, expected = read_all_datasets(path), read_all_datasets(expected_path)
    assert list(actual) == list(expected)
    for name, values in actual.items():
        np.testing.assert_array_equal(values, expected[name], err_msg=name, strict=True)


def list_file_names(directory):
    """Return the sorted names of the entries of `directory`."""
    return sorted(path.name for path in directory.iterdir())
