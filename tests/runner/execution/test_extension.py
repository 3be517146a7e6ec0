"""An extended result is bitwise equal to a fresh one, and only its missing parts are computed."""

import shutil
import warnings

import pytest

import fastar
from fastar.errors import RecomputedWarning
from fastar.runner.execution import provenance, warm_start
from fastar.runner.execution.supervisor import RunStopped
from fastar.runner.execution.thread_pool import TaskRunner
from fastar.runner.storage.checkpoint import Checkpoint
from tests.engines.simulation.model_cases import CASES, START
from tests.runner.execution.support import (
    HEBB_SOURCE,
    SMALL_SPEC,
    assert_refused,
    assert_same_bits,
    invoke_cli,
    list_file_names,
    override_spec,
    write_spec,
)
from tests.support import ENSEMBLE, ROOT, SGD

SIMULATION = override_spec(SMALL_SPEC, theory=None)
ANALYSES = {"fixed_points": {}, "flow_field": {"points": 3}}


@pytest.fixture
def started_tasks(monkeypatch):
    """Return a list of the names of started tasks. "+" marks those that have a saved state."""
    task_names, create_job = [], TaskRunner._create_job

    def record_task(runner):
        task_names.append(runner._task.name + "+" * bool(runner._saved_record))
        return create_job(runner)

    monkeypatch.setattr(TaskRunner, "_create_job", record_task)
    return task_names


@pytest.fixture
def run_extensions(tmp_path, started_tasks):
    """Return a function that runs each of its specs as an extension of the previous one.

    It compares each result with a fresh run, and returns the last one's tasks and warnings.
    """

    def run_extensions(*specs):
        output_path = tmp_path / "a.h5"
        fastar.run(specs[0], output_path)
        for spec in specs[1:]:
            fastar.run(spec, tmp_path / "fresh.h5", overwrite=True)
            started_tasks.clear()
            with warnings.catch_warnings(record=True, action="always") as caught:
                fastar.run(spec, output_path, extend=True)
            assert_same_bits(output_path, tmp_path / "fresh.h5")
        return sorted(started_tasks), [
            str(each.message) for each in caught if each.category is RecomputedWarning
        ]

    return run_extensions


def sweep_lam(*values):
    return {"model.lam": list(values)}


@pytest.mark.parametrize("method", ["overlaps", "weights"])
def test_only_new_replicas_are_computed(run_extensions, method):
    spec = override_spec(SMALL_SPEC, start={"random": True}, simulation={"method": method})
    assert run_extensions(spec, override_spec(spec, simulation={"replicas": 12})) == (
        ["simulation/0/3-12"],
        [],
    )


@pytest.mark.parametrize(
    ("before", "after", "new"),
    [
        (sweep_lam(0.1, 0.2), sweep_lam(0.2, 0.15, 0.1), [1]),
        ({}, sweep_lam(0.2, 0.1), [0]),
        ({}, {"model.K": [1, 2]}, [0]),  # a default follows it, and the students' axis is padded
        ({"model.K": [1, 2]}, {"seed": [0, 1], "model.K": [2, 1]}, [2, 3]),
        ({"model.K": [1, 2]}, {"model.M, model.K": [[2, 1], [1, 1], [2, 2]]}, [1]),
        ({"start.Q0": [[[2, 0], [0, 1]]]}, {"start.Q0": [1, [[2, 0], [0, 1]]]}, [0]),
    ],
)
def test_only_new_swept_values_are_computed(run_extensions, before, after, new):
    started_tasks = [f"simulation/{point}/0-3" for point in new] + [
        f"theory/{point}/0-1" for point in new
    ]
    assert run_extensions(
        override_spec(SMALL_SPEC, sweep=before), override_spec(SMALL_SPEC, sweep=after)
    ) == (started_tasks, [])


SGD_SIMULATION = {
    "model": {"rule": "sgd", "K": 2, "M": 2, "eta": 0.5},
    "start": {"R0": 0.1},
    "alpha": {"end": 2, "step": 1},
    "simulation": {"N": 40, "replicas": 3},
}


@pytest.mark.parametrize(
    ("key", "default", "other"),
    [
        ("model.weight_decay", 0, 0.1),
        ("model.sphere", False, True),
        ("model.T", [1, 1], [1, 2]),
        ("model.v_teacher", [1, 1], [1, 2]),
        ("data.drift", 0, 0.1),
        ("data.spikes", [0, 0], [1, 0]),
        ("data.spectrum", 1, 2),
        ("start.v", 1, 2),
        ("start.Q0", [[1, 0], [0, 1]], 2),
        ("simulation.method", "overlaps", "weights"),
    ],
)
def test_new_sweep_reuses_the_point_at_the_default(run_extensions, key, default, other):
    after = override_spec(SGD_SIMULATION, sweep={key: [other, default]})
    assert run_extensions(SGD_SIMULATION, after) == (["simulation/0/0-3"], [])


def test_explicit_default_may_be_omitted(run_extensions):
    before = override_spec(
        SGD_SIMULATION, model={"sphere": False}, data={"drift": 0}, start={"v": 1}
    )
    after = override_spec(SGD_SIMULATION, simulation={"replicas": 4})
    assert run_extensions(before, after) == (["simulation/0/3-4"], [])


@pytest.mark.parametrize(
    ("group", "key", "values"),
    [
        ("theory", "theory.rtol", [1e-8, 1e-6]),
        ("theory", "model.student_scale", [2**-0.5, 1]),
        ("fixed_points", "fixed_points.subspace", ["symmetric", "diagonal"]),
    ],
)
def test_new_sweep_reuses_a_computed_default(run_extensions, group, key, values):
    before = override_spec(SMALL_SPEC, theory=None, simulation=None) | {group: {}}
    assert run_extensions(before, override_spec(before, sweep={key: values})) == (
        [f"{group}/1/0-1"],
        [],
    )


@pytest.mark.parametrize(
    ("before", "after", "expected_tasks", "cause"),
    [
        (
            {"sweep": {"model.eta": [0.1, 0.1 * 3]}},
            {"sweep": {"model.eta": [0.1, 0.3, 0.4]}},
            ["simulation/1/0-3", "simulation/2/0-3"],
            "model.eta is not exactly the same",
        ),
        (
            {"start": {"R0": 0.1 * 3}},
            {"start": {"R0": 0.3}, "simulation": {"replicas": 4}},
            ["simulation/0/0-4"],
            "start.R0 is not exactly the same",
        ),
        (
            {"alpha": {"at": [0, 0.1 * 3]}},
            {"alpha": {"at": [0, 0.3]}},
            ["simulation/0/0-3"],
            "new values of α",
        ),
    ],
)
def test_value_that_differs_by_rounding_is_recomputed(
    run_extensions, before, after, expected_tasks, cause
):
    spec = SGD_SIMULATION | {"alpha": {"at": [0, 1]}}
    started_tasks, (message,) = run_extensions(
        override_spec(spec, **before), override_spec(spec, **after)
    )
    assert started_tasks == expected_tasks and cause in message


def build_scheduled_spec(end, key=None, at=(), values=(), method="overlaps", **options):
    spec = override_spec(SGD_SIMULATION, alpha={"end": end}, simulation={"method": method})
    return spec | ({"schedule": {key: {"at": at, "values": values, **options}}} if key else {})


@pytest.mark.parametrize(
    ("key", "values", "method"),
    [
        ("model.eta", [0.5, 0.1, 1], "overlaps"),
        ("model.eta", [0.5, 0.1, 1], "weights"),
        ("model.weight_decay", [0, 0.1, 0], "overlaps"),
        ("model.v_teacher", [1, 2, 3], "overlaps"),  # ε_g at the breakpoint changes too
        ("model.v_teacher", [1, 2, 3], "weights"),
    ],
)
def test_simulation_warm_starts_past_a_new_breakpoint(run_extensions, key, values, method):
    """The first breakpoint is on the old end, and the second after it."""
    specs = [
        build_scheduled_spec(2, method=method),
        build_scheduled_spec(4, key, [0, 2], values[:2], method),
        build_scheduled_spec(7, key, [0, 2, 5], values, method),
    ]
    assert run_extensions(*specs) == (["simulation/0/0-3+"], [])


@pytest.mark.parametrize(
    ("before", "after", "cause"),
    [
        (
            build_scheduled_spec(2),
            build_scheduled_spec(4, "data.drift", [0, 3], [0, 0.1]),
            "a schedule of [data] was added",
        ),
        (
            build_scheduled_spec(2, method="weights"),
            build_scheduled_spec(4, "model.weight_decay", [0, 3], [0, 0.1], "weights"),
            "rounds differently",
        ),
        (
            build_scheduled_spec(2.02),  # 81 patterns, of which the last comes at α = 2
            build_scheduled_spec(4, "model.v_teacher", [0, 2.02], [1, 2]),
            "before the end of the last bag",
        ),
        (
            build_scheduled_spec(2),
            build_scheduled_spec(2, "model.v_teacher", [0, 2], [1, 2]),
            "at the last output",
        ),
        (
            override_spec(build_scheduled_spec(2), simulation=None, theory={}),
            override_spec(
                build_scheduled_spec(4, "model.eta", [0, 3], [0.5, 0.1]), simulation=None, theory={}
            ),
            "the whole schedule of model.eta",
        ),
    ],
)
def test_new_breakpoint_that_may_change_bits_is_recomputed(run_extensions, before, after, cause):
    _, (message,) = run_extensions(before, after)
    assert cause in message


@pytest.mark.parametrize(
    ("at", "values", "options", "alpha"),
    [
        ([0, 1, 1.5], [0.5, 0.2, 0.1], {}, 1.5),
        ([0, 3], [0.5, 0.2], {}, 1),
        ([0, 1], [0.5, 0.2], {"shape": "linear"}, 0),
        ([0, 1], [0.5, 0.2], {"period": 1.25}, 1.25),
    ],
)
def test_schedule_that_differs_before_the_old_end_is_refused(tmp_path, at, values, options, alpha):
    fastar.run(build_scheduled_spec(2, "model.eta", [0, 1], [0.5, 0.2]), tmp_path / "a.h5")
    after = build_scheduled_spec(4, "model.eta", at, values, **options)
    with pytest.raises(fastar.FastarError, match=f"model.eta than this spec from α = {alpha} on"):
        fastar.run(after, tmp_path / "a.h5", extend=True)


def test_rule_file_named_only_by_the_result_is_not_read(tmp_path):
    rule = tmp_path / "rule.py"
    rule.write_text(HEBB_SOURCE)
    fastar.run(SIMULATION | {"model": {"rule": f"{rule}:hebb"}}, tmp_path / "a.h5")
    rule.write_text("raise SystemExit")
    with pytest.raises(fastar.FastarError, match=r"has model\.rule = .*which this spec lacks"):
        fastar.run(SIMULATION, tmp_path / "a.h5", extend=True)


def test_analyses_are_reused_and_a_group_can_be_added(run_extensions):
    before = override_spec(SMALL_SPEC, simulation=None) | ANALYSES
    assert run_extensions(before, SMALL_SPEC | ANALYSES) == (["simulation/0/0-3"], [])


def test_swept_replica_count_reuses_the_largest_old_point(run_extensions):
    specs = (
        override_spec(SMALL_SPEC, sweep={"simulation.replicas": n}) for n in ([1, 3], [1, 3, 5])
    )
    assert run_extensions(*specs) == (["simulation/2/3-5"], [])


def test_flow_is_recomputed_for_a_later_end(run_extensions):
    spec = override_spec(SMALL_SPEC, alpha=None, simulation={"end": 5}) | {"alpha": {"end": 50}}
    started_tasks, (message,) = run_extensions(spec, override_spec(spec, alpha={"end": 1e4}))
    assert started_tasks == ["theory/0/0-1"]
    assert (
        message.startswith("theory: 1 of the points") and "steps of the method 'exact'" in message
    )


WEIGHTS = {"method": "weights", "inputs": "binary", "test_patterns": 20, "save_weights": True}
ENGINES = {
    "overlaps": {"simulation": {"method": "overlaps", "test_patterns": 20}},
    "weights": {"simulation": WEIGHTS},
    "long bags": {"model": {"L": 20}, "simulation": {"method": "overlaps"}},
    "an ensemble": {"model": ENSEMBLE, "simulation": {"method": "overlaps"}},
}


def build_simulation_spec(end, replicas, **tables):
    spec = SIMULATION | {"alpha": {"end": end, "per_decade": 3}}
    if "rule" in tables.get("model", {}):
        spec |= {"model": {}, "start": {}}
    return override_spec(override_spec(spec, simulation={"replicas": replicas, "N": 64}), **tables)


@pytest.mark.parametrize("name", ENGINES)
def test_simulation_warm_starts_for_a_later_end(run_extensions, name):
    """The old end is on the grid, off it, within a batch, or in the same bag as the new end."""
    steps = [(3.3, 3), (10, 3), (10, 11), (10.001, 11), (77, 12)]
    started_tasks = run_extensions(
        *(build_simulation_spec(*step, **ENGINES[name]) for step in steps)
    )
    assert started_tasks == (["simulation/0/0-11+", "simulation/0/11-12"], [])


@pytest.mark.slow
@pytest.mark.parametrize("method", ["overlaps", "weights"])
@pytest.mark.parametrize("name", CASES)
def test_every_model_feature_supports_a_warm_start(run_extensions, name, method):
    tables = CASES[name].tables | {"start": START, "simulation": {"method": method}}
    assert run_extensions(*(build_simulation_spec(end, 3, **tables) for end in (0.33, 2))) == (
        ["simulation/0/0-3+"],
        [],
    )


def test_warm_start_can_be_stopped_loaded_and_resumed(tmp_path):
    output_path, after = tmp_path / "a.h5", build_simulation_spec(1e5, 3)
    fastar.run(build_simulation_spec(10, 3), output_path)
    write_spec(tmp_path, after)
    time_limit_options = "--time-limit", "1e-9", "--checkpoint-every", "1e-4"
    assert (
        invoke_cli(
            tmp_path, "run", "spec.toml", "-o", output_path, "--extend", *time_limit_options
        ).exit_code
        == 75
    )
    partial_eps_g = fastar.load(f"{output_path}.checkpoint")["simulation"].eps_g
    assert partial_eps_g.sel(alpha=[0, 10]).notnull().all() and partial_eps_g[:, -1].isnull().all()
    fastar.run(after, output_path, extend=True)
    fastar.run(after, tmp_path / "fresh.h5")
    assert_same_bits(output_path, tmp_path / "fresh.h5")


@pytest.mark.parametrize(
    ("before", "after", "cause"),
    [
        (
            build_simulation_spec(10, 3),
            build_simulation_spec(20, 3, alpha={"per_decade": 6}),
            "new values of α before",
        ),
        (
            *(
                build_simulation_spec(end, 3, model=SGD | {"activation": "linear", "eta": 9})
                for end in (50, 99)
            ),
            "diverged",
        ),
        (
            *(
                build_simulation_spec(end, 3, simulation=WEIGHTS | {"save_weights": False})
                for end in (1, 2)
            ),
            "too large",
        ),
    ],
)
def test_point_without_a_warm_start_is_recomputed(
    run_extensions, monkeypatch, before, after, cause
):
    monkeypatch.setattr(warm_start, "END_STATE_BUDGET_BYTES", 5000)
    started_tasks, (message,) = run_extensions(before, after)
    assert started_tasks == ["simulation/0/0-3"] and cause in message


def test_failed_point_is_recomputed_and_a_rule_file_may_move(tmp_path, run_extensions):
    for name in ("rule.py", "moved.py"):
        (tmp_path / name).write_text(f"# {name}\n{HEBB_SOURCE}")
    before = override_spec(SIMULATION, sweep={"model.fuse": [2, 20]})
    before["model"] = {"rule": f"{tmp_path}/rule.py:hebb"}
    after = override_spec(
        before, model={"rule": f"{tmp_path}/moved.py:hebb"}, simulation={"replicas": 4}
    )
    with pytest.warns(RuntimeWarning, match="failed"):
        started_tasks, (message,) = run_extensions(before, after)
    assert started_tasks == ["simulation/0/0-4", "simulation/1/3-4"] and "'failed'" in message
    (tmp_path / "moved.py").write_text(HEBB_SOURCE.replace("p.eta *", "2 * p.eta *"))
    with pytest.raises(fastar.FastarError, match="the rule's code is not the same"):
        fastar.run(override_spec(after, simulation={"replicas": 5}), tmp_path / "a.h5", extend=True)


def test_result_of_another_build_is_recomputed(tmp_path, monkeypatch, started_tasks):
    with monkeypatch.context() as patch:
        patch.setattr(provenance, "ENGINE_DIGEST", "other")
        fastar.run(SMALL_SPEC, tmp_path / "a.h5")
    write_spec(tmp_path, override_spec(SMALL_SPEC, simulation={"replicas": 4}))
    started_tasks.clear()
    output = invoke_cli(tmp_path, "run", "spec.toml", "-o", "a.h5", "--extend").output
    assert "another build of fastar" in output and "all of it is computed again" in output
    assert sorted(started_tasks) == ["simulation/0/0-4", "theory/0/0-1"]


def test_result_of_the_first_release_is_recomputed(tmp_path):
    output_path = shutil.copy(ROOT / "tests/runner/storage/format-1.h5", tmp_path / "a.h5")
    (tmp_path / "spec.toml").write_text(fastar.load(output_path).attrs["spec"])
    options = "run", "spec.toml", "-o", output_path, "--extend", "--set", "simulation.replicas=9"
    assert "so all of it is computed again" in invoke_cli(tmp_path, *options).output
    assert fastar.load(output_path)["simulation"].sizes["replica"] == 9


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("simulation.replicas=2", "[simulation] has 3 replicas, and this spec only 2"),
        ("alpha.at=[0, 1]", "values up to α = 10, and this spec ends at 1"),
        ("alpha.at=[0, 1, 100]", "values at α = 10, which this spec lacks"),
        ("sweep.model.lam=[0.1, 0.3]", "model.lam = 0.2"),
        ("sweep.seed=[1, 2]", "seed = 0"),
        ("simulation.N=50", "simulation.N is 40 there and 50 here"),
        ("model.student_scale=1", "model.student_scale is 0.7"),
    ],
)
def test_extension_that_would_drop_data_is_refused(tmp_path, setting, message):
    write_spec(tmp_path, override_spec(SMALL_SPEC, sweep=sweep_lam(0.1, 0.2)))
    invoke_cli(tmp_path, "run", "spec.toml")
    assert message in assert_refused(tmp_path, "run", "spec.toml", "--extend", "--set", setting)


def test_extend_is_idempotent_and_rejects_invalid_options(tmp_path):
    write_spec(tmp_path, SMALL_SPEC)
    assert "Wrote" in invoke_cli(tmp_path, "run", "spec.toml", "--extend").output
    assert "already finished" in invoke_cli(tmp_path, "run", "spec.toml", "--extend").output
    assert "not both" in assert_refused(tmp_path, "run", "spec.toml", "--extend", "--overwrite")
    assert "--extend" in assert_refused(
        tmp_path, "run", "spec.toml", "--set", "simulation.replicas=4"
    )
    write_spec(tmp_path, SIMULATION)
    assert "has [theory], which" in assert_refused(tmp_path, "run", "spec.toml", "--extend")
    with pytest.raises(fastar.FastarError, match="needs `out`"):
        fastar.run(SMALL_SPEC, extend=True)


def test_old_file_is_kept_until_the_new_one_is_complete(tmp_path, monkeypatch, started_tasks):
    output_path, after = tmp_path / "a.h5", override_spec(SMALL_SPEC, sweep=sweep_lam(0.1, 0.2))
    fastar.run(SMALL_SPEC, output_path)
    before, save = output_path.read_bytes(), Checkpoint.__setitem__

    def save_and_stop(checkpoint, task, record):
        save(checkpoint, task, record)
        raise RunStopped

    with monkeypatch.context() as patch:
        patch.setattr(Checkpoint, "__setitem__", save_and_stop)
        started_tasks.clear()
        for _ in range(3):  # twice while it copies, and once while it computes
            with pytest.raises(RunStopped):
                fastar.run(after, output_path, threads=1, extend=True)
    assert output_path.read_bytes() == before
    assert fastar.load(f"{output_path}.checkpoint")["theory"].eps_g.sel(lam=0.1).notnull().all()
    fastar.run(after, output_path, extend=True)
    assert sorted(started_tasks) == ["simulation/1/0-3", "theory/1/0-1"] and list_file_names(
        tmp_path
    ) == ["a.h5"]
    fastar.run(after, tmp_path / "fresh.h5")
    assert_same_bits(output_path, tmp_path / "fresh.h5")


def test_shards_extend_a_result(tmp_path, started_tasks):
    write_spec(tmp_path, SMALL_SPEC)
    arguments = "spec.toml", "--set", "simulation.replicas=19"
    invoke_cli(tmp_path, "run", *arguments, "-o", "fresh.h5")
    invoke_cli(tmp_path, "run", "spec.toml")
    started_tasks.clear()
    for shard in ("0/2", "1/2"):
        invoke_cli(tmp_path, "run", *arguments, "--extend", "--shard", shard)
    assert invoke_cli(tmp_path, "merge", *arguments, "--extend").exit_code == 0
    assert sorted(started_tasks) == ["simulation/0/11-19", "simulation/0/3-11"]
    assert_same_bits(tmp_path / "spec.h5", tmp_path / "fresh.h5")
