"""The kernels on other CPUs: cross-compiled for `TARGETS`, and run for a generic CPU."""

import json
import os
import subprocess
import sys

import numba
import numpy as np
import pytest

from fastar.numerics.jit import compilation
from tests.numerics.jit import programs
from tests.numerics.jit.cross_compile import TARGETS
from tests.support import ROOT


def run_on_generic_cpu(program, cache_directory):
    """Return the output of `cross_compile` for `program`. Generic x86 has only SSE2, and no FMA."""
    command = [sys.executable, "-m", "tests.numerics.jit.cross_compile", program]
    environment = os.environ | {
        "NUMBA_CPU_NAME": "generic",
        "FASTAR_CACHE_DIR": str(cache_directory),
    }
    return json.loads(subprocess.check_output(command, cwd=ROOT, env=environment))


@pytest.fixture(scope="module")
def generic_results(tmp_path_factory):
    return run_on_generic_cpu("run_components", tmp_path_factory.mktemp("cache"))


@pytest.mark.parametrize("target", TARGETS)
def test_rule_and_kernel_use_the_widest_vectors_of_the_target(generic_results, target):
    assert list(generic_results[target].values()) == [True, True]


def test_generic_cpu_agrees_within_roundoff(generic_results):
    expected = programs.run_components()
    for name, tolerance in {"normals": 2e-6, "tiles": 1e-13, "signs": 1e-14}.items():
        np.testing.assert_allclose(
            generic_results["value"][name], expected[name], 0, tolerance, err_msg=name
        )


@pytest.mark.skipif(numba.config.CPU_NAME == "generic", reason="the host target is already generic")
def test_each_target_has_its_own_cache(generic_results):
    assert generic_results["cache_directory"] != compilation.get_cache_directory().name


@pytest.mark.slow
def test_all_engines_cross_compile_and_agree_on_generic_cpu(tmp_path):
    generic = run_on_generic_cpu("run_engines", tmp_path)
    assert generic["aarch64"] == generic["avx512"]
    vectorised = [name for name, has_vectors in generic["aarch64"].items() if has_vectors]
    kernels = [name for name in vectorised if not name.startswith("rule_")]
    assert len(kernels) >= 3  # the sampled flow and the two simulations
    for name, expected in programs.run_engines().items():
        # Normals have single precision, and a sampled flow chooses other step sizes.
        tolerance = {"exact": 1e-8, "sampled": 1e-5}.get(name.split()[0], 1e-6)
        np.testing.assert_allclose(generic["value"][name], expected, tolerance, 1e-12, err_msg=name)
