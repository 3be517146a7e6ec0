"""The layering of the source, and the package as users install it."""

import ast
import re
import subprocess
import sys
import venv

import pytest

from tests.support import ROOT


def list_imports(path):
    nodes = ast.walk(ast.parse(path.read_text("utf-8")))
    imports = (node for node in nodes if isinstance(node, ast.ImportFrom))
    return [f"{node.module}.{alias.name}" for node in imports for alias in node.names]


def test_imports_follow_the_order_of_the_architecture():
    table = (ROOT / "docs/architecture.md").read_text("utf-8")
    table = table.partition("| package | job |")[2].partition("\n## ")[0]
    layers = re.findall(r"^\| `([\w.]+)` \|", table, re.M)

    def get_rank(module):
        """Return the row of the innermost layer that holds `module`, or -1 for a leaf utility."""
        ranks = (i for i, name in enumerate(layers) if f"{module}.".startswith(f"fastar.{name}."))
        return max(ranks, default=-1)

    for path in set(ROOT.glob("fastar/**/*.py")) - set(ROOT.glob("fastar/__*.py")):
        rank = get_rank(".".join(path.relative_to(ROOT).with_suffix("").parts))
        assert all(get_rank(module) <= rank for module in list_imports(path)), path


def test_no_test_module_is_imported_and_no_benchmark_imports_tests():
    for path in ROOT.glob("tests/**/*.py"):
        assert not any(".test_" in module for module in list_imports(path)), path
    for path in ROOT.glob("bench/*.py"):
        assert not any(module.startswith("tests.") for module in list_imports(path)), path


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_installs_and_runs_outside_the_checkout(tmp_path, source):
    def run(*command):
        return subprocess.check_output(command, cwd=tmp_path, text=True)

    target = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run(sys.executable, "-m", "pip", "wheel", "--no-deps", ROOT)
        (target,) = tmp_path.glob("fastar_sim-*.whl")
    venv.create(tmp_path / "env", with_pip=True)
    run("env/bin/pip", "install", target)
    assert list(tmp_path.glob("env/lib/*/site-packages/fastar/py.typed"))
    (tmp_path / "first.toml").write_text(run("env/bin/fastar", "example", "first"), "utf-8")
    run("env/bin/fastar", "run", "first.toml", "--plot")
    assert "overlaps" in run("env/bin/fastar", "info", "first.h5")
    weights = "--set", 'simulation.method="weights"', "--set", "simulation.end=10"
    run("env/bin/fastar", "run", "first.toml", "-o", "weights.h5", *weights)
    assert "weights" in run("env/bin/fastar", "info", "weights.h5").replace("weights.h5", "")
    assert (tmp_path / "first.png").stat().st_size > 10_000
