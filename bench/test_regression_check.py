"""Shows that `--against` passes the code as it is, and catches a kernel slowed on purpose."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

# A plugin that makes weight space draw its normals three times over.
SLOWER = """
from fastar.numerics.jit.compilation import routine
from fastar.numerics.random.variates import fill_normal
from fastar.engines.simulation.weight_space import patterns

@routine
def thrice(stream, out):
    for _ in range(3):
        fill_normal(stream, out)

patterns.fill_normal = thrice
"""


def test_a_slowed_kernel_is_caught(request, tmp_path):
    if request.config.getoption("benchmark_disable"):
        pytest.skip("it compares timings")

    def bench(*options, **environment):
        one = ["bench/test_targets.py::test_weights[ar-gaussian-300]"]
        command, root = [sys.executable, "-m", "pytest", *one, *options], Path(__file__).parents[1]
        return subprocess.run(command, cwd=root, env=os.environ | environment, capture_output=True)

    saved = tmp_path / "saved.json"
    (tmp_path / "slower.py").write_text(SLOWER)
    assert bench(f"--benchmark-json={saved}").returncode == 0
    assert bench(f"--against={saved}").returncode == 0
    private = {"PYTHONPATH": str(tmp_path), "FASTAR_CACHE_DIR": str(tmp_path)}
    slowed = bench(f"--against={saved}", "-p", "slower", **private)
    assert slowed.returncode == 1
    assert b"slower: the ratio is" in slowed.stdout
