"""A rule's digest changes with every edit that can change a result, and with nothing else."""

import ast
import importlib
import pickle
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from numba import cloudpickle

from fastar import toolkit
from fastar.compiler import compute_rule_identity
from fastar.compiler.rule_identity import list_public_names
from fastar.compiler.signatures import get_rule_functions
from fastar.rules.loading import BUILT_IN_NAMES, load_rule
from tests.rules.support import load_model_rule
from tests.support import ROOT

RULE = '''import numba
from numba.extending import overload
from fastar import Exact, Parameter, Rule
from fastar.rules.ar import ar
from fastar.toolkit import sgn

SCALE, LIMITS = 2.0, {"K": 3}
ar_error = ar.error

@numba.njit("float64(float64, float64)", fastmath=False)
def gap(a, b):
    return a - b

def bend(h): ...

@overload(bend)
def choose_bend(h):
    return lambda h: h * 5

def step(x, y, p, f, *, floor=0.5):
    """A docstring."""
    size = SCALE * gap(a=x[0], b=y[0])  # a comment
    f[0] = max(sgn(size) * bend(ar_error(x, y, p)), floor)

def averages(J, B, p, response, diffusion):
    diffusion[0, 0] = 1.0

first, second = lambda model: 1 / model["K"], lambda model: 2 / model["K"]
mine = Rule(
    step, error=ar.error, fixed={"L": 2, "M": 1},
    exact=Exact(averages, obstacle=lambda model: "big" if model["K"] > LIMITS["K"] else None),
    parameters={
        "n": Parameter(3, at_least=0), "rate": Parameter(first),
        "student_scale": ar.parameters["student_scale"],
    },
)
'''


def load_file(text, directory):
    directory.mkdir()
    (directory / f"{directory.name}.py").write_text(text)
    return load_model_rule({"rule": f"{directory}/{directory.name}.py:mine"})


def execute_text(text):
    """Return the rule of `text`, whose functions have no source, as in a %%time cell."""
    exec(compile(text, "<timed exec>", "exec"), names := {"__name__": "__main__"})
    return names["mine"]


SIGNIFICANT_EDITS = [
    ('"L": 2', '"L": 10'),
    ("Parameter(3,", "Parameter(4,"),
    ("at_least=0", "at_least=0, integer=True"),
    ("Parameter(first)", "Parameter(second)"),
    ('ar.parameters["student_scale"]', 'ar.parameters["teacher_scale"]'),
    ('"K": 3', '"K": 4'),
    ("= 2.0", "= 2.5"),
    ("floor=0.5", "floor=0.6"),
    ("gap(a, b):\n    return a - b", "gap(b, a):\n    return b - a"),
    ('"float64(', '"float32('),
    ("fastmath=False", "fastmath=True"),
    ("h * 5", "h * 6"),
    ("import sgn", "import erf as sgn"),
    ("max(", "min("),
    ("step, error", "step, symmetric=True, error"),
    ("Exact(averages,", "Exact(averages, resolution=0,"),
]
COSMETIC_EDITS = [
    ('"""A docstring."""', '"""Another,\n    longer one."""'),
    ('    """A docstring."""\n', ""),
    ("# a comment", "\n\n    # another"),
    ("    size =", "    size: float ="),
    ("a=x[0], b=y[0]", "\n        a=x[0],\n        b=y[0],\n    "),
    ("(x, y, p, f,", "(x: list, y, p, f,"),
    ('"L": 2, "M": 1', '"M": 1, "L": 2'),
    ("3, at_least=0", "3.0, at_least=1"),
    ("fastmath=False", "nogil=True"),
    ("2 / model", "5 / model"),
]


@pytest.mark.parametrize("kind", ["digest", "source_digest"])
def test_only_significant_edits_change_the_digest(kind, tmp_path):
    def compute_digest(text, name):
        return getattr(compute_rule_identity(load_file(text, tmp_path / name)), kind)

    original = compute_digest(RULE, "original")
    assert all(old in RULE for old, _ in COSMETIC_EDITS)
    detected_edits = [
        edit
        for index, edit in enumerate(SIGNIFICANT_EDITS + COSMETIC_EDITS)
        if compute_digest(RULE.replace(*edit), f"edit{index}") != original
    ]
    assert detected_edits == SIGNIFICANT_EDITS


@pytest.mark.parametrize(
    "statements",
    [
        "def gain(): return settings.GAIN",
        "def gain(): return getattr(settings, 'GAIN')",
        "NAME = 'GAIN'\ndef gain(): return getattr(settings, NAME)",
        "def read(module): return module.GAIN\ndef gain(): return read(settings)",
        "gain = functools.partial(lambda module: module.GAIN, settings)",
        "gain = (lambda value: lambda: value)(settings.GAIN)",
        "def gain(value=settings.GAIN): return value",
        "TABLE = numpy.zeros(5000)\nTABLE[2500] = settings.GAIN\ndef gain(): return TABLE.sum()",
        "def gain(): return settings.scale(1.0)",
    ],
)
def test_edit_of_another_module_changes_both_digests(write_model, tmp_path, statements):
    identities = []
    for gain in (1.0, 1.0, 2.0):
        (tmp_path / "settings.py").write_text(f"GAIN = {gain}\ndef scale(h): return {gain} * h")
        model = write_model("f[0] = gain()", f"import functools, numpy, settings\n{statements}")
        identities.append(compute_rule_identity(load_model_rule(model)))
    original, reloaded, edited = identities
    assert original == reloaded
    assert edited.digest != original.digest and edited.source_digest != original.source_digest


def test_source_digest_is_stable_across_releases(tmp_path):
    """If this fails, an upgrade would refuse the finished results of users' rules."""
    assert (
        compute_rule_identity(load_file(RULE, tmp_path / "rule")).source_digest
        == "dbb39dfff7c7cb59f736"
    )


def test_built_in_digest_ignores_the_names_and_paths_of_fastars_source(monkeypatch):
    def compute_digests():
        rules = [load_rule(name, Path()) for name in BUILT_IN_NAMES]
        rules += [replace(rule, exact=replace(rule.exact, resolution=0.5)) for rule in rules]
        return [compute_rule_identity(rule).digest for rule in rules]

    expected = compute_digests()
    assert expected[0] == "0739c6318086a04910df" and len(set(expected)) == len(expected)
    for rule in (load_rule(name, Path()) for name in BUILT_IN_NAMES):
        defaults = [p.default for p in rule.parameters.values() if callable(p.default)]
        for function in (*get_rule_functions(rule).values(), *defaults, rule.exact.seconds):
            if "contract" not in function.__module__:
                monkeypatch.setitem(function.__globals__, "__name__", "fastar.rules.moved")
            for attribute in ("__name__", "__qualname__", "__doc__"):
                monkeypatch.setattr(function, attribute, "renamed")
    assert compute_digests() == expected


def test_each_toolkit_function_has_its_own_name():
    assert {f"toolkit {name}" for name in toolkit.__all__} <= set(list_public_names().values())


PORTABLE = """import math
import fastar
from fastar.rules.ar import ar
RATE = 0.5
def make_gain(scale):
    def gain(h, count=2):
        return scale * math.tanh(h) if count == 0 else gain(h, count - 1)
    return gain
gain = make_gain(2.0)
def step(x, y, p, f, offset=0.25):
    f[0] = RATE * gain(y[0] - x[0]) * math.sqrt(3.0) + offset
mine = fastar.Rule(step, error=lambda x, y, p: x[0] - y[0], parameters=ar.parameters)
"""


def test_digest_does_not_depend_on_how_the_code_was_compiled(tmp_path):
    expected = compute_rule_identity(load_file(PORTABLE, tmp_path / "rule"))
    notebook = {"__name__": "__main__"}
    for statement in ast.parse(PORTABLE).body:
        exec(compile(ast.Module([statement], []), "<cell>", "exec"), notebook)
    assert expected.source_digest
    for rule in (notebook["mine"], execute_text(PORTABLE)):
        assert compute_rule_identity(rule)[:2] == (expected.digest, None)


def test_digest_survives_pickling_by_value(tmp_path):
    """As for a joblib worker."""
    for rule in (load_file(PORTABLE, tmp_path / "rule"), load_rule("ar", Path())):
        assert (
            compute_rule_identity(pickle.loads(cloudpickle.dumps(rule)))[:2]
            == compute_rule_identity(rule)[:2]
        )


@pytest.mark.parametrize(
    ("old", "new"),
    [("3.0", "77.0"), ("RATE = 0.5", "RATE = 77.0"), ("=0.25", "=77.0"), ("def step", "77.0 def")],
)
def test_module_edited_after_import_records_the_code_that_ran(tmp_path, monkeypatch, old, new):
    (path := tmp_path / "edited_rule.py").write_text(PORTABLE)
    monkeypatch.syspath_prepend(tmp_path)
    rule = importlib.import_module("edited_rule").mine
    del sys.modules["edited_rule"]
    path.write_text(PORTABLE.replace(old, new))
    identity = compute_rule_identity(rule)
    assert "77.0" not in identity.source
    assert all(text in identity.source for text in ("sqrt(3.0)", "RATE = 0.5", "offset=0.25"))
    assert identity[:2] == compute_rule_identity(load_file(PORTABLE, tmp_path / "original"))[:2]


def test_helper_edited_before_its_source_was_read_is_not_recorded(tmp_path, monkeypatch):
    (path := tmp_path / "edited_helper.py").write_text("def gain(h):\n    return 2 * h")
    monkeypatch.syspath_prepend(tmp_path)
    gain = importlib.import_module("edited_helper").gain
    del sys.modules["edited_helper"]
    path.write_text("def gain(h):\n    return 77 * h")
    identity = compute_rule_identity(
        replace(load_rule("ar", Path()), error=lambda x, y, p: gain(x[0]))
    )
    assert "source of gain is not available" in identity.source and "77" not in identity.source
    assert identity.source_digest is None


def test_rule_typed_at_the_prompt_records_its_source():
    input_text = """import fastar.compiler
def step(x, y, p, f):
    f[0] = 0.5 * y[0]

rule = fastar.Rule(step, error=lambda x, y, p: x[0] ** 2)
print(fastar.compiler.compute_rule_identity(rule).source)
"""
    command = [sys.executable, "-i"]
    output = subprocess.run(
        command, input=input_text, text=True, capture_output=True, cwd=ROOT
    ).stdout
    assert "f[0] = 0.5 * y[0]" in output and "x[0] ** 2" in output
