"""The option `--against`, and a closing table of the ratios, worst first."""

import json
from pathlib import Path

import pytest

from bench.meter import Meter

REPORTS = pytest.StashKey[dict]()


def pytest_addoption(parser):
    parser.addoption("--against", type=Path, help="fail where slower than this --benchmark-json")


@pytest.fixture(scope="session")
def saved_ratios(request):
    path = request.config.getoption("--against")
    saved = json.loads(path.read_text())["benchmarks"] if path else []
    return {entry["fullname"]: entry["extra_info"].get("ratio") for entry in saved}


@pytest.fixture
def meter(benchmark, saved_ratios, request):
    request.config.stash.setdefault(REPORTS, {})[request.node.name] = benchmark.extra_info
    return Meter(benchmark, saved_ratios.get(benchmark.fullname))


def pytest_terminal_summary(terminalreporter, config):
    reports = {name: dict(info) for name, info in config.stash.get(REPORTS, {}).items() if info}
    for against in ("baseline", "flow_cost") if reports else ():
        terminalreporter.section(f"times faster than {against}")
        rows = [item for item in reports.items() if item[1]["against"] == against]
        for name, info in sorted(rows, key=lambda row: row[1]["ratio"]):
            others = [f"{key}={info[key]:.3g}" for key in info if key not in ("ratio", "against")]
            terminalreporter.line(f"{info['ratio']:10.4g}  {name}  {' '.join(others)}")
