"""How long a user waits before anything happens: whole commands, each in a new process."""

import os

import pytest

from bench.workloads import run_cli
from fastar.cli.examples import EXAMPLES_DIRECTORY

FIRST_SPEC = EXAMPLES_DIRECTORY / "first.toml"


def test_help(meter):
    meter.report(meter.measure_best(lambda: run_cli("--help")))


@pytest.mark.parametrize("options", [[], ["--quick"]], ids=["timed", "quick"])
def test_check(meter, options):
    meter.report(meter.measure_best(lambda: run_cli("check", FIRST_SPEC, *options), warm_up=True))


@pytest.mark.parametrize("options", [[], ["--plot"]], ids=["file", "file and plot"])
def test_first_spec_with_a_warm_cache(meter, tmp_path, options):
    def work():
        run_cli("run", FIRST_SPEC, "--overwrite", *options, cwd=tmp_path)

    meter.report(meter.measure_best(work, warm_up=True))


def test_first_spec_with_a_cold_cache(meter, tmp_path):
    cold = os.environ | {"FASTAR_CACHE_DIR": str(tmp_path)}
    meter.report(
        meter.measure_best(lambda: run_cli("run", FIRST_SPEC, cwd=tmp_path, env=cold), rounds=1)
    )
