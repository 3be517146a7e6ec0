"""Analyses support sweeps, shards, result files and CSV export, as the engines do."""

import csv
import io
from collections import Counter

import fastar
from tests.runner.execution.support import (
    SMALL_SPEC,
    assert_same_bits,
    invoke_cli,
    override_spec,
    write_spec,
)

RUN_SHARD_WITH_TIME_LIMIT = (
    "run",
    "spec.toml",
    "--time-limit",
    1e-3,
    "--checkpoint-every",
    1e-3,
    "--shard",
)
SPEC = override_spec(
    SMALL_SPEC,
    alpha=None,
    theory=None,
    simulation=None,
    fixed_points={},
    flow_field={"points": 3},
    threshold={"parameter": "lam", "between": [0.03, 0.1], "tolerance": 1e-2},
    sweep={"model.lam": [0.03, 0.04], "start.Q0": [1, 2]},
)


def test_analyses_have_only_relevant_swept_axes_and_resume_in_shards(tmp_path):
    result = fastar.run(write_spec(tmp_path, SPEC), tmp_path / "whole.h5")
    swept = {name: group.attrs["swept"] for name, group in result.children.items()}
    assert swept == {"fixed_points": "lam", "flow_field": "lam", "threshold": "Q0"}
    for shard in ("0/2", "1/2"):
        while (status := invoke_cli(tmp_path, *RUN_SHARD_WITH_TIME_LIMIT, shard).exit_code) == 75:
            pass
        assert status == 0
    assert invoke_cli(tmp_path, "merge", "spec.toml").exit_code == 0
    assert_same_bits(tmp_path / "spec.h5", tmp_path / "whole.h5")


def test_export_has_a_row_for_each_fixed_point_node_and_threshold(tmp_path):
    result = fastar.run(SPEC, tmp_path / "spec.h5")
    rows = csv.DictReader(io.StringIO(invoke_cli(tmp_path, "export", "spec.h5").stdout))
    assert Counter(row["group"] for row in rows) == {
        "fixed_points": result["fixed_points/eps_g"].count(),
        "flow_field": result["flow_field/d_length"].count(),
        "threshold": 2,
    }
