"""The SDE has the distributions of the exact process, and a wrong noise amplitude is detected."""

import pytest

from tests.engines.diffusion.support import compute_two_sample_p_value, run_diffusion
from tests.support import AR, ENSEMBLE, SGD, get_example_path, run_simulation

SIGNIFICANCE_LEVEL = 0.01
ASYMMETRIC_START = {"Q0": [[0.3, 0.0], [0.0, 0.5]], "R0": [[0.2, 0.0], [0.05, 0.1]]}
TWO_LAYERS = SGD | {"eta2": 0.5, "v_teacher": [1.0, -0.7], "noise": 0.2}
LINEAR = {"rule": "sgd", "activation": "linear", "eta": 0.5, "noise": 0.3}
CLUSTERS = {"weights": [0.7, 0.3], "means": [[1.0, 0.0], [0.0, 1.5]], "variances": [1.0, 2.0]}
BLOCKS = {"spectrum": [2.0, 0.5], "shares": [0.3, 0.7], "teacher_shares": [0.6, 0.4]}


def make_case(name, model, start, at, N=1000, slow=False, **options):
    marks = [pytest.mark.slow] * slow
    return pytest.param(model, start, at, N, options, id=name, marks=marks)


CASES = [
    make_case("ar trapped", AR | {"lam": 0.03}, {"R0": 0.1}, [10, 100]),
    make_case("ensemble", ENSEMBLE, {"random": True}, [2, 20]),
    make_case("noisy sgd", SGD | {"noise": 0.3}, ASYMMETRIC_START, [2, 20]),
    make_case(
        "variables on the sphere",
        TWO_LAYERS | {"sphere": True},
        ASYMMETRIC_START | {"v": [0.5, -0.2]},
        [2, 10],
    ),
    make_case(
        "blocks, a spike and drift",
        LINEAR,
        {},
        [2],
        N=4000,
        data=BLOCKS | {"spikes": 1, "drift": 0.2},
    ),
    make_case("ar leaving its plateau", AR | {"lam": 0.07}, {}, [100, 500, 1000, 2000], slow=True),
    make_case("ar trapped for long", AR | {"lam": 0.03}, {"R0": 0.1}, [3000], slow=True),
    make_case(
        "sgd leaving its plateau", SGD | {"eta": 1.0, "noise": 0.1}, {}, [50, 150, 300], slow=True
    ),
    make_case(
        "clusters in bags",
        AR | {"lam": 0.3, "signal": "average"},
        {"R0": 0.3},
        [1],
        N=4000,
        slow=True,
        data={"weights": [0.8, 0.2], "variances": [[1.0, 0.5], [4.0, 6.0]]},
    ),
    # These have no exact flow.
    make_case(
        "rare errors", {"rule": get_example_path("perceptrons.py:adatron")}, {}, [100], slow=True
    ),
    make_case(
        "clusters with means",
        {"rule": get_example_path("lvq.py:lvq1"), "M": 2, "eta": 0.5},
        {"Q0": ASYMMETRIC_START["Q0"]},
        [2],
        slow=True,
        data=CLUSTERS,
    ),
    make_case(
        "steps along the students",
        {"rule": get_example_path("components.py:sanger"), "K": 2, "M": 2, "eta": 0.2},
        ASYMMETRIC_START,
        [3],
        slow=True,
        data={"spikes": [2.0, 1.0]},
    ),
]


@pytest.mark.parametrize(("model", "start", "at", "N", "options"), CASES)
def test_500_replicas_match_overlap_space_distribution(model, start, at, N, options):
    exact = run_simulation(
        model, start, at, N=N, replicas=500, method="overlaps", seed=1, **options
    )
    actual = run_diffusion(model, start, at, N=N, replicas=500, **options)
    assert compute_two_sample_p_value(actual, exact) > SIGNIFICANCE_LEVEL
    # Only the noise depends on N, so doubling N halves its variance.
    half_variance = run_diffusion(model, start, at, N=2 * N, replicas=500, **options)
    assert compute_two_sample_p_value(half_variance, exact) < SIGNIFICANCE_LEVEL
