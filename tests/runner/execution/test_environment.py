"""Runs without a home directory, and together with `multiprocessing`."""

import os
import subprocess
import sys

import pytest

from tests.runner.execution.support import (
    HEBB_SOURCE,
    SMALL_SPEC,
    enforce_file_permissions,
    launch_cli,
    list_file_names,
    override_spec,
    patch_command,
    run_python,
    wait_for_exit,
    write_spec,
)

SIMULATION = override_spec(SMALL_SPEC, theory=None)

REMOVE_PASSWD_ENTRY = """
import pwd

def raise_key_error(uid):
    raise KeyError(uid)

pwd.getpwuid = raise_key_error
"""


@pytest.mark.parametrize("home", ["missing", "read-only"])
def test_run_and_plot_need_no_home_directory(tmp_path, home):
    write_spec(tmp_path, SIMULATION)
    removed = ("HOME", "USER", "LOGNAME", "XDG_", "FASTAR_CACHE_DIR", "MPLCONFIGDIR")
    environment = {name: text for name, text in os.environ.items() if not name.startswith(removed)}
    (tmp_path / "home").mkdir(0o555)
    if home == "read-only":
        environment["HOME"] = str(tmp_path / "home")
    command = patch_command(REMOVE_PASSWD_ENTRY)
    options = {"command": command, "env": environment, "preexec_fn": enforce_file_permissions}
    status, output = wait_for_exit(launch_cli(tmp_path, "run", "spec.toml", "--plot", **options))
    assert status == 0, output
    assert list_file_names(tmp_path) == ["home", "spec.h5", "spec.png", "spec.toml"]


def test_run_fixes_no_start_method_and_starts_no_resource_tracker():
    """The tracker is the process that warns of leaked semaphores when an MPI rank is killed."""
    code = (
        "import multiprocessing, fastar, psutil\n"
        f"fastar.run({SIMULATION}, threads=2)\n"
        "multiprocessing.set_start_method('spawn')\n"
        "print(psutil.Process().children())"
    )
    assert run_python(code) == "[]\n"


WORKERS = f"""
import multiprocessing, sys
from concurrent.futures import ProcessPoolExecutor
import fastar
{HEBB_SOURCE}
SPEC = {SIMULATION} | {{"model": {{"rule": hebb}}}}

if __name__ == "__main__":
    expected = fastar.run(SPEC, threads=2)["simulation"]
    multiprocessing.set_start_method(sys.argv[1])
    with multiprocessing.Pool(1) as pool:
        assert pool.apply(fastar.run, (SPEC, None, 2))["simulation"].equals(expected)
    with ProcessPoolExecutor(1) as pool:
        assert pool.submit(fastar.run, SPEC, "a.h5", 2).result()["simulation"].equals(expected)
"""


@pytest.mark.parametrize("start_method", ["forkserver", "spawn"])
def test_workers_run_a_rule_of_the_main_script(tmp_path, start_method):
    (tmp_path / "main.py").write_text(WORKERS)
    command = [sys.executable, "main.py", start_method]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert (process.returncode, process.stderr) == (0, "")
