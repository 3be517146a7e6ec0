"""Property test: any spec either runs or raises `SpecError`."""

import copy
import math
import tomllib
from contextlib import suppress
from functools import cache

from hypothesis import HealthCheck, event, given, settings
from hypothesis import strategies as st

import fastar
from fastar.runner.execution.plan import RunPlan
from fastar.runner.execution.runner import run_in_memory
from fastar.runner.execution.supervisor import Supervisor
from fastar.runner.execution.thread_pool import ThreadScheduler
from fastar.runner.spec import load_spec
from fastar.runner.spec.document import set_key
from fastar.runner.spec.tables import TABLE_NAMES, TABLES, build_model_schema
from fastar.runner.storage.tree import build_tree
from tests.runner.execution.support import SMALL_SPEC

MODELS = [
    SMALL_SPEC["model"],
    {"rule": "ensemble", "teachers": 3, "R_B": 0.7, "eta": 0.1},
    {"rule": "sgd", "K": 2, "M": 2, "eta": 0.5},
]
ANALYSES = {
    "fixed_points": {},
    "flow_field": {"points": 3},
    "threshold": {"parameter": "lam", "between": [0.03, 0.1]},
}
BASE_SPECS = [
    *(SMALL_SPEC | {"model": model} for model in MODELS),
    *({"model": MODELS[0], "start": {"R0": 0.1}, name: table} for name, table in ANALYSES.items()),
]

NUMBERS = [0, 1, 2, -1, 7, 0.5, 0.999999, 1e-300, 1e-9, 1e4, 1e9, 1e30, 1e100, 1e300, 2**63 - 1]
WORDS = "exact weights overlaps binary inf linear relu average sign-flip full diagonal fold error"
LISTS = [[0], [1e-300, 1e30], [0.1, 0.4], [[1, 1], [1, 1]], [[0, 0.5], [0.5, 0]], [[1e-9]], [[]]]
EDGE_VALUES = [*NUMBERS, *WORDS.split(), *LISTS, True, 10**400, math.inf, math.nan]

arbitrary_values = st.recursive(
    st.sampled_from(EDGE_VALUES) | st.floats() | st.text(max_size=3) | st.dates(),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["from", "to", "count", "log", "N"]), inner)
    ),
    max_leaves=4,
)


@cache
def list_base_keys(base_index):
    spec = load_spec(BASE_SPECS[base_index])
    schemas = TABLES | {"model": build_model_schema(spec.get_model({}).rule)}
    return [
        f"{name}.{key}".lstrip(".") for name in spec.tables for key in schemas[name].list_keys()
    ]


@cache
def list_valid_edge_values(base_index, key):
    """Return the edge values that pass the validation of `key`, and so reach the engines."""
    valid = []
    for value in EDGE_VALUES:
        spec = copy.deepcopy(BASE_SPECS[base_index])
        set_key(spec, key, value)
        with suppress(fastar.SpecError):
            load_spec(spec)
            valid.append(value)
    return valid or EDGE_VALUES


@st.composite
def draw_spec(draw):
    """Draw a valid spec with a few keys set or swept, mostly to edge values."""
    base_index = draw(st.integers(0, len(BASE_SPECS) - 1))
    spec, sweep = copy.deepcopy(BASE_SPECS[base_index]), {}
    for key in draw(st.lists(st.sampled_from(list_base_keys(base_index)), min_size=1, max_size=3)):
        edge_values = st.sampled_from(list_valid_edge_values(base_index, key))
        if draw(st.integers(0, 4)) == 4:
            sweep[key] = draw(st.lists(edge_values, min_size=1, max_size=2))
        else:
            set_key(spec, key, draw(edge_values))
    spec["sweep"] = sweep
    if draw(st.integers(0, 3)) == 3:
        key = draw(
            st.sampled_from([*list_base_keys(base_index), *TABLE_NAMES, "model.", "no.such.key"])
        )
        set_key(spec, draw(st.sampled_from([key, f"sweep.{key}"])), draw(arbitrary_values))
    return spec


def is_quick(plan):
    """Return whether `plan` runs briefly, and with a K and M that other tests also compile."""
    model, swept = plan.spec.get_model({}), {axis.name for axis in plan.spec.sweep}
    has_common_sizes = model.K == model.M <= 2 and not swept & {"K", "M"}
    return has_common_sizes and sum(task.seconds for task in plan.point_tasks) < 0.2


@settings(
    max_examples=200,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
@given(draw_spec())
def test_any_spec_runs_or_raises_spec_error(spec):
    try:
        plan = RunPlan(load_spec(spec))
    except fastar.SpecError as error:
        assert str(error)
        event("rejected")
        return
    if not is_quick(plan):
        event("planned")
        return
    result = build_tree(run_in_memory(plan, ThreadScheduler(1), Supervisor()))
    event("finished")
    for group in result.children.values():
        # An exception inside an engine would leave its repr in the message.
        assert not any("Error(" in message for message in group["message"].values.flat)
    assert RunPlan(load_spec(tomllib.loads(result.attrs["spec"]))).document == plan.document
