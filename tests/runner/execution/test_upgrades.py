"""A finished result stays finished under a later fastar, and another run is still refused."""

import re
import shutil
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np
import pydantic
import pytest

import fastar
from fastar.rules.loading import load_rule
from fastar.runner.execution import provenance
from fastar.runner.execution.existing_result import describe_run_difference
from fastar.runner.execution.plan import RunPlan
from fastar.runner.spec import load_spec, tables
from fastar.runner.storage.records import get_current_environment
from tests.runner.execution.support import (
    HEBB_SOURCE,
    SMALL_SPEC,
    assert_refused,
    invoke_cli,
    override_spec,
    write_spec,
)
from tests.support import SGD

RUN = ("run", "spec.toml")
STORED_RESULTS = Path(__file__).parents[1] / "storage"

# The specs and rules of two stored results of fastar 0.1.0, which are never regenerated.
FIRST_THEORY = {"samples": 1_000_000}  # its default, which such a file does not mark as one
BUILT_IN_SPEC = override_spec(SMALL_SPEC, theory=FIRST_THEORY, sweep={"model.lam": [0.08, 0.1]})
USER_RULE_SPEC = override_spec(SMALL_SPEC, theory=None, seed=7) | {
    "model": {"rule": "rules.py:hebb"}
}
RULES_SOURCE = HEBB_SOURCE.replace("import math", "import math\nimport gains").replace(
    "p.eta *", "p.eta * gains.gain() *"
)
GAINS_SOURCE = "GAIN = 0.5\n\n\ndef gain():\n    return GAIN\n"


def write_spec_and_rule(directory, spec):
    (directory / "rules.py").write_text(RULES_SOURCE)
    (directory / "gains.py").write_text(GAINS_SOURCE)
    write_spec(directory, spec)


def replace_in_file(path, old, new):
    text = path.read_text()
    assert old in text
    path.write_text(text.replace(old, new))


def replace_bytecode_digest(path):
    """Make the result at `path` that of an earlier release, on a Python with other bytecode."""
    with h5py.File(path, "r+") as file:
        file.attrs["fastar_version"], file.attrs["rule_digest"] = "0.1.5", "other"
        file.attrs["spec"] = re.sub("<Rule .*>", "<Rule other>", file.attrs["spec"])


def assert_kept(directory, *arguments):
    """Assert that the command keeps spec.h5 as a finished result, and return its output."""
    before = (directory / "spec.h5").read_bytes()
    result = invoke_cli(directory, *arguments)
    assert result.exit_code == 0 and "already finished" in result.output
    assert (directory / "spec.h5").read_bytes() == before
    return result.output


@pytest.fixture(autouse=True)
def simulate_later_release(monkeypatch):
    monkeypatch.setattr(provenance, "ENGINE_DIGEST", "later")
    monkeypatch.setattr(provenance, "ENGINE_VERSION", f"{fastar.__version__} later")


@pytest.fixture
def user_rule_directory(tmp_path):
    """Return a directory with a user's rule, and its result from an earlier release."""
    write_spec_and_rule(tmp_path, USER_RULE_SPEC)
    invoke_cli(tmp_path, *RUN)
    replace_bytecode_digest(tmp_path / "spec.h5")
    return tmp_path


@pytest.fixture
def built_in_directory(tmp_path):
    write_spec_and_rule(tmp_path, BUILT_IN_SPEC)
    shutil.copy(STORED_RESULTS / "format-1.h5", tmp_path / "spec.h5")
    return tmp_path


def change_simulation_table(monkeypatch, **fields):
    table = pydantic.create_model("Table", __base__=tables.SimulationTable, **fields)
    monkeypatch.setitem(tables.TABLES, "simulation", table)


def test_result_of_the_first_release_is_kept_and_its_version_reported(built_in_directory):
    for command in (RUN, ("merge", "spec.toml"), (*RUN, "--shard", "0/2")):
        assert re.search(
            r"made by .*fastar 0\.1\.0.*--overwrite", assert_kept(built_in_directory, *command)
        )
    with pytest.warns(RuntimeWarning, match=r"fastar 0\.1\.0.*overwrite=True") as caught:
        assert (
            fastar.run(BUILT_IN_SPEC, built_in_directory / "spec.h5").attrs["fastar_version"]
            == "0.1.0"
        )
    assert caught[0].filename == __file__
    assert invoke_cli(built_in_directory, *RUN, "--overwrite").exit_code == 0
    assert "made by" not in assert_kept(built_in_directory, *RUN)


def test_sgd_result_from_before_the_second_layer_is_kept(tmp_path):
    simulation = {"N": 100, "replicas": 2, "method": "overlaps"}
    spec = {"model": SGD, "start": {"R0": 0.1}, "alpha": {"at": [1, 10]}}
    write_spec(tmp_path, spec | {"theory": FIRST_THEORY, "simulation": simulation})
    shutil.copy(STORED_RESULTS / "format-1-sgd.h5", tmp_path / "spec.h5")
    assert "fastar 0.1.0" in assert_kept(tmp_path, *RUN)
    for key in ("model.eta2", "model.v_teacher", "start.v", "data.drift"):
        assert f"{key} is absent there" in assert_refused(tmp_path, *RUN, "--set", f"{key}=2")
    for command in ("info", "plot", "export"):
        assert invoke_cli(tmp_path, command, "spec.h5").exit_code == 0
    old, new = fastar.load(tmp_path / "spec.h5"), fastar.run(tmp_path / "spec.toml")
    for group in ("theory", "simulation"):
        np.testing.assert_allclose(new[group]["Q"], old[group]["Q"], rtol=1e-7)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"start": {"R0": 0.2}}, "start.R0 is 0.1 there and 0.2 here"),
        ({"start": None}, "start.R0 is 0.1 there and 0"),
        ({"theory": {"rtol": 1e-6}}, "theory.rtol is"),
        ({"simulation": {"end": 1}}, "simulation.end is absent there"),
        ({"fixed_points": {}}, "the list of groups is"),
        ({"theory": None}, "the list of groups is"),
        ({"sweep": None}, "model.lam is"),
    ],
)
def test_different_spec_is_refused(built_in_directory, change, message):
    write_spec(built_in_directory, override_spec(BUILT_IN_SPEC, **change))
    assert message in assert_refused(built_in_directory, *RUN)


def test_changed_default_is_accepted_and_changed_explicit_key_is_refused(
    user_rule_directory, monkeypatch
):
    change_simulation_table(monkeypatch, inputs=(str, "binary"))
    assert re.search(
        "inputs is .gaussian. there and .binary. here", assert_kept(user_rule_directory, *RUN)
    )
    assert "simulation.inputs is" in assert_refused(
        user_rule_directory, *RUN, "--set", "simulation.inputs=binary"
    )
    write_spec(user_rule_directory, override_spec(USER_RULE_SPEC, seed=None))
    assert "seed is 7 there and 0 here" in assert_refused(user_rule_directory, *RUN)


def test_new_key_is_accepted_unless_it_is_explicit(built_in_directory, monkeypatch):
    class Root(tables.RootTable):
        noise: float = 0.0

    monkeypatch.setitem(tables.TABLES, "", Root)
    assert_kept(built_in_directory, *RUN)
    assert "noise is absent there" in assert_refused(built_in_directory, *RUN, "--set", "noise=0.5")


def test_rule_identity_ignores_edits_without_numerical_effect(user_rule_directory):
    replace_in_file(
        user_rule_directory / "rules.py",
        "p, f):\n",
        'p, f):\n    """Hebb (1949)."""\n    # A remark.\n',
    )
    replace_in_file(
        user_rule_directory / "rules.py",
        "hebb =",
        "import os\ndef unused():\n    return os\nhebb =",
    )
    (user_rule_directory / "rules.py").rename(user_rule_directory / "moved.py")
    output = assert_kept(
        user_rule_directory, *RUN, "--set", "model.rule=moved.py:hebb", "--set", "title=New"
    )
    assert "fastar 0.1." in output


@pytest.mark.parametrize(
    ("file", "old", "new"),
    [
        ("rules.py", "sgn(y[0])\n", "y[0]\n"),
        ("rules.py", '"L": 1', '"L": 2'),
        ("rules.py", "Parameter(1.0", "Parameter(2.0"),
        ("rules.py", " eps_g=eps_g,", ""),
        ("rules.py", "hebb =", "gains.GAIN = 3.0\nhebb ="),
        ("gains.py", "0.5", "0.6"),
    ],
)
def test_edited_rule_is_refused(user_rule_directory, file, old, new):
    replace_in_file(user_rule_directory / file, old, new)
    assert "holds the result of another run" in assert_refused(user_rule_directory, *RUN)


def test_other_rule_in_the_same_file_is_refused(user_rule_directory):
    with (user_rule_directory / "rules.py").open("a") as file:
        file.write("other = Rule(step, error=error, parameters=parameters, fixed=hebb.fixed)")
    assert_kept(user_rule_directory, *RUN)
    assert "the rule's code is" in assert_refused(
        user_rule_directory, *RUN, "--set", "model.rule=rules.py:other"
    )


def test_imported_constant_is_part_of_the_rule_identity(tmp_path):
    write_spec_and_rule(tmp_path, USER_RULE_SPEC)
    replace_in_file(tmp_path / "gains.py", "GAIN = 0.5", "from numbers_used import GAIN")
    (tmp_path / "numbers_used.py").write_text("GAIN = 0.5")
    invoke_cli(tmp_path, *RUN)
    replace_bytecode_digest(tmp_path / "spec.h5")
    assert_kept(tmp_path, *RUN)
    replace_in_file(tmp_path / "numbers_used.py", "0.5", "0.6")
    assert "the rule's code is not the same" in assert_refused(tmp_path, *RUN)


@pytest.mark.parametrize("form", ["name", "object"])
def test_built_in_result_of_version_0_2_0_is_finished(tmp_path, form):
    path = Path(shutil.copy(STORED_RESULTS / f"version-0.2.0-{form}.h5", tmp_path))
    content = path.read_bytes()
    rule = "ar" if form == "name" else load_rule("ar", tmp_path)
    with pytest.warns(RuntimeWarning, match=r"fastar 0\.2\.0.*It is kept"):
        result = fastar.run(override_spec(SMALL_SPEC, simulation=None, model={"rule": rule}), path)
    assert path.read_bytes() == content and np.isfinite(result["theory"].eps_g).all()


@pytest.mark.parametrize("name", ["format-1-rule.h5", "version-0.2.0-rule.h5"])
def test_old_result_of_a_users_rule_is_replaced_only_on_request(tmp_path, name):
    write_spec_and_rule(tmp_path, USER_RULE_SPEC)
    shutil.copy(STORED_RESULTS / name, tmp_path / "spec.h5")
    for options in ((), ("--extend",)):
        message = " ".join(assert_refused(tmp_path, *RUN, *options).split())
        assert re.search("cannot be compared.*--overwrite", message)
    assert np.isfinite(fastar.load(tmp_path / "spec.h5")["simulation"].eps_g).all()
    assert invoke_cli(tmp_path, *RUN, "--overwrite").exit_code == 0
    assert_kept(tmp_path, *RUN)


def test_rule_without_source_is_matched_by_its_bytecode(tmp_path):
    def create_plan_from_source(text):
        exec(text, names := {"__name__": "__main__"})
        return RunPlan(load_spec(USER_RULE_SPEC | {"model": {"rule": names["hebb"]}}))

    (tmp_path / "rules.py").write_text(HEBB_SOURCE)
    from_file = RunPlan(
        load_spec(USER_RULE_SPEC | {"model": {"rule": f"{tmp_path}/rules.py:hebb"}})
    )
    for plan in (from_file, create_plan_from_source(HEBB_SOURCE)):
        recorded = provenance.build_root_attributes(plan, [get_current_environment()])
        assert not describe_run_difference(create_plan_from_source(HEBB_SOURCE), tmp_path, recorded)
        assert not describe_run_difference(from_file, tmp_path, recorded)
        assert describe_run_difference(
            create_plan_from_source(HEBB_SOURCE.replace("p.eta *", "-p.eta *")), tmp_path, recorded
        )


def test_rule_passed_as_an_object_is_matched_by_its_source(tmp_path):
    write_spec_and_rule(tmp_path, USER_RULE_SPEC)
    rule, out = load_rule("rules.py:hebb", tmp_path), tmp_path / "spec.h5"
    fastar.run(USER_RULE_SPEC | {"model": {"rule": rule}}, out)
    replace_bytecode_digest(out)
    with pytest.warns(RuntimeWarning, match=r"fastar 0\.1\.5"):
        fastar.run(USER_RULE_SPEC | {"model": {"rule": rule}}, out)
    with pytest.raises(fastar.FastarError, match="the rule's code is not the same"):
        fastar.run(
            USER_RULE_SPEC | {"model": {"rule": replace(rule, fixed={"K": 1, "M": 1, "L": 2})}}, out
        )


EXTENDED_RULE_SOURCE = """
from fastar import Observable, Variable
WEIGHT = 2.0
def field(x, y, p):
    return WEIGHT * x[0] * y[0]
def square(x, y, p):
    return x[0] * x[0]
def wider(w=1.0, size=1, first="a", function=field, cubed=lambda x, y, p: x[0] ** 3):
    observables = {"seen": Observable(function), "cubed": cubed}
    variables = {first: Variable(w), "ab".replace(first, ""): Variable(1.0, size)}
    sized = parameters | {"unused": Parameter(1.0, size=size)}
    return Rule(step, error=error, parameters=sized, variables=variables, observables=observables)
"""


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("w=1.0", "w=2.0"),
        ("size=1", 'size="K"'),
        ('first="a"', 'first="b"'),
        ("function=field", "function=square"),
        ("WEIGHT = 2.0", "WEIGHT = 3.0"),
        ("x[0] * y[0]", "x[0] + y[0]"),
        ("** 3", "** 4"),
        ("# nothing", ""),
    ],
)
def test_variables_and_observables_are_part_of_the_rule_identity(tmp_path, old, new):
    """The rule is passed as an object, so the source of the call to `Rule` is not compared."""

    def create_plan(name, source):
        (tmp_path / f"{name}.py").write_text(f"{HEBB_SOURCE}{source}\nrule = wider()")
        return RunPlan(
            load_spec(USER_RULE_SPEC | {"model": {"rule": load_rule(f"{name}.py:rule", tmp_path)}})
        )

    recorded = provenance.build_root_attributes(
        create_plan("before", EXTENDED_RULE_SOURCE), [get_current_environment()]
    )
    current_plan = create_plan("after", EXTENDED_RULE_SOURCE.replace(old, new))
    for attributes in recorded, recorded | {"fastar_version": "0.1.5", "rule_digest": "other"}:
        assert bool(describe_run_difference(current_plan, tmp_path, attributes)) == (
            old in EXTENDED_RULE_SOURCE
        )


def test_data_and_sphere_keys_are_compared(built_in_directory):
    assert "data.spikes is absent there" in assert_refused(
        built_in_directory, *RUN, "--set", "data.spikes=1"
    )
    assert "model.sphere is absent there" in assert_refused(
        built_in_directory, *RUN, "--set", "model.sphere=true"
    )
