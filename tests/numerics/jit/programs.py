"""Programs whose results are compared between CPUs. Each returns a dict of lists."""

import numpy as np

from fastar.compiler import BoundRule
from fastar.compiler.kernel_interface import apply_to_lanes
from fastar.model import build_model
from fastar.numerics.jit.compilation import kernel
from fastar.numerics.jit.vector import LANES
from fastar.numerics.random.streams import STREAM_SHAPE, seed_stream
from fastar.numerics.random.variates import NORMAL_CHUNK_SIZE, fill_normal
from fastar.rules.loading import load_rule
from fastar.toolkit.signs import average_four_signs
from tests.support import AR, ENSEMBLE, ROOT, SGD, run_simulation, run_table, run_theory


def _call_components(stream, normals, rule, tiles, rho):
    seed_stream(stream, 1, 0, 0, 0, False)
    fill_normal(stream, normals)
    apply_to_lanes(rule.step, rule, tiles, 1)
    return average_four_signs(rho, 0, 1, 2, 3)


def run_components():
    """Run the generator, a rule with the toolkit's erf and exp, and a mean of four signs."""
    model = build_model(load_rule("sgd", ROOT), {"K": 2, "M": 2, "eta": 0.5})
    rule = BoundRule(model).get_function_table("step")
    tiles = np.random.default_rng(0).standard_normal((1, rule.rows.total, LANES))
    loadings = 1 - 1e-9 * np.arange(1, 5)
    rho = np.outer(loadings, loadings) + np.diag((1 - loadings) * (1 + loadings))
    normals = np.empty(4 * NORMAL_CHUNK_SIZE, np.float32)
    signs = kernel(_call_components)(np.empty(STREAM_SHAPE, np.uint64), normals, rule, tiles, rho)
    return {"normals": normals.tolist(), "tiles": tiles.ravel().tolist(), "signs": [signs]}


def run_engines():
    """Return ε_g from each engine, for the built-in rules."""
    start, at, size = {"R0": 0.3}, [1, 5], {"N": 300, "replicas": 3}
    results = {
        "exact ar": run_theory(AR, start, [1, 1e3, 1e6], method="exact"),
        "exact sgd": run_theory(SGD, start, at, method="exact"),
        "exact ensemble": run_theory(ENSEMBLE, start, at),
        "sampled ar": run_theory(AR, start, at, method="monte-carlo", samples=1e5),
        "sampled sgd": run_theory(SGD, start, at, method="monte-carlo", samples=1e5),
        "binary sgd": run_simulation(SGD, start, at, **size, inputs="binary", test_patterns=100),
    }
    for method in ("overlaps", "weights"):
        for model in (AR, SGD, ENSEMBLE):
            results[f"{method} {model['rule']}"] = run_simulation(
                model, start, at, **size, method=method
            )
    values = {name: result.eps_g.values.ravel().tolist() for name, result in results.items()}
    points = run_table("fixed_points", SGD).eps_g.values
    return values | {"exact fixed points": np.sort(points[np.isfinite(points)]).tolist()}
