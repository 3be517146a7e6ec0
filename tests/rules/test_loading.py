"""Rule files load as Python would import them, with the current source of their modules."""

import os
import subprocess
import sys

import pytest

import fastar
from tests.rules.support import compile_roles, load_model_rule, write_rule
from tests.support import ROOT

RETURN_RATE = "return RATE"


def load_rate(model):
    return load_model_rule(model).step(None, None, None, None)


def test_dataclasses_and_pickle_work_during_loading(write_model):
    definitions = """import dataclasses, pickle
@dataclasses.dataclass
class Settings:
    rate: "float" = 2.0
RATE = pickle.loads(pickle.dumps(Settings())).rate"""
    assert load_rate(write_model(RETURN_RATE, definitions)) == 2.0


def test_sibling_modules_load_from_their_current_source(tmp_path, monkeypatch):
    for rate in (1, 2):
        model = write_rule(tmp_path / str(rate), RETURN_RATE, "from rates import RATE")
        (tmp_path / f"{rate}/rates.py").write_text(f"RATE = {rate}")
    monkeypatch.syspath_prepend(tmp_path / "1")
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    try:
        imported = __import__("rates")
        assert load_rate(model) == 2
        helper, model = tmp_path / "1/rates.py", {"rule": f"{tmp_path}/1/rule.py:mine"}
        mtime = helper.stat().st_mtime_ns
        helper.write_text("RATE = 3")
        os.utime(helper, ns=(mtime, mtime))  # so that its .pyc looks current
        assert load_rate(model) == 3
        assert sys.modules["rates"] is imported
    finally:
        del sys.modules["rates"]


@pytest.mark.parametrize(
    ("file", "definitions"),
    [
        ("rule.py", "from kit.rates import RATE"),
        ("rule.py", "import importlib\nRATE = importlib.import_module('k' + 'it.rates').RATE"),
        ("kit/rule.py", "from .rates import RATE"),
        ("kit/rule.py", "from kit.rates import RATE"),
        ("kit/rule.py", "from rates import RATE"),
    ],
)
def test_packages_load_and_are_unloaded(write_model, tmp_path, file, definitions):
    (tmp_path / "kit").mkdir()
    (tmp_path / "kit/__init__.py").touch()
    for rate in (1, 2):
        (tmp_path / "kit/rates.py").write_text(f"RATE = {rate}")
        assert load_rate(write_model(RETURN_RATE, definitions, name=file)) == rate
    assert not {"kit", "rates", "rule"} & set(sys.modules)


@pytest.mark.parametrize("name", ["math.py", "numpy.py", "my.first-rule.py"])
def test_rule_and_sibling_may_have_names_of_installed_modules(write_model, tmp_path, name):
    import statistics

    (tmp_path / "statistics.py").write_text("import math, numpy\nRATE = math.sqrt(numpy.int8(4))")
    assert load_rate(write_model(RETURN_RATE, "from statistics import RATE", name=name)) == 2
    assert sys.modules["statistics"] is statistics


@pytest.mark.parametrize(
    ("definitions", "message"),
    [
        ("raise SystemExit(3)", r"rule\.py:11: SystemExit: 3"),
        ("Rule(print, error=error)", r"rule\.py:11: `step` must be a function"),
        ("Rule(step, error=error, exact=step)", r"rule\.py:11: `exact` must be an Exact"),
        ("\0", r"rule\.py.*null bytes"),
    ],
)
def test_load_error_names_file_and_line(write_model, definitions, message):
    with pytest.raises(fastar.SpecError, match=message):
        load_model_rule(write_model(definitions=definitions))


def test_numba_cached_helper_loads_in_a_new_process(write_model):
    definitions = "import numba\n@numba.njit(cache=True)\ndef gain(h):\n    return 2 * h"
    model = write_model("f[0] = gain(y[0])", definitions)
    compile_roles(model, "step")
    script = f"from tests.rules.support import compile_roles; compile_roles({model}, 'step')"
    assert subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=False).returncode == 0


@pytest.mark.parametrize("name", ["sphere", "cluster", "position"])
@pytest.mark.parametrize(
    ("group", "declaration"),
    [("parameters", fastar.Parameter(1.0)), ("variables", fastar.Variable(1.0))],
)
def test_reserved_name_is_rejected(name, group, declaration):
    with pytest.raises(fastar.SpecError, match=f"cannot be called '{name}': "):
        fastar.Rule(load_rate, error=load_rate, **{group: {name: declaration}})
