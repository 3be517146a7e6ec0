"""What the tests of the engines share."""

import json
from pathlib import Path

import numpy as np

import fastar

ROOT = Path(__file__).parents[1]
REFERENCE = json.loads((ROOT / "tests/reference.json").read_text())
TRAJECTORIES = {case["name"]: case for case in REFERENCE["trajectories"]}
FRAME = json.loads((ROOT / "tests/reference-frame.json").read_text())
FRAME_CASES = {case["name"]: case for case in FRAME["cases"]}

AR = {"rule": "ar", "K": 2, "M": 2, "L": 3, "lam": 0.1}
ENSEMBLE = {"rule": "ensemble", "teachers": 3, "R_B": 0.7, "eta": 0.3, "kappa": 0.2}
SGD = {"rule": "sgd", "K": 2, "M": 2, "eta": 0.5}


def get_example_path(name):
    return str(ROOT / "runs" / name)


def run_table(
    table, model, start=None, at=None, seed=0, threads=None, schedule=None, data=None, **options
):
    """Run a spec with one `table`, whose keys are `options`, and return that group's Dataset."""
    spec = {"seed": seed, "model": model, "start": start or {}, table: options}
    if data:
        spec["data"] = data
    if schedule:
        spec["schedule"] = {
            name if "." in name else f"model.{name}": entry for name, entry in schedule.items()
        }
    if at is not None:
        spec["alpha"] = {"at": [float(alpha) for alpha in at]}
    return fastar.run(spec, threads=threads)[table].to_dataset()


def run_theory(model, start, at, **options):
    return run_table("theory", model, start, at, **options)


def run_simulation(model, start, at, **options):
    return run_table("simulation", model, start, at, **options)


def compute_mean_and_error(values):
    count = values.sizes["replica"]
    return values.mean("replica").values, values.std("replica", ddof=1).values / count**0.5


def draw_overlaps(rng, K, M):
    """Q, R and T of vectors in general position."""
    vectors = rng.standard_normal((K + M, K + M + 2)) / (K + M) ** 0.5
    C = vectors @ vectors.T
    C = (C + C.T) / 2
    return C[:K, :K], C[:K, K:], C[K:, K:]


def assert_same_bits(first, second):
    for name in ("eps_g", "Q", "R", "length", "R_J", "R_BJ", "eps_test", "eps_g_err"):
        if name in first:
            np.testing.assert_array_equal(first[name], second[name], err_msg=name)
