"""Models and starts drawn at random, singular and extreme ones among them."""

from typing import NamedTuple

import numpy as np

SIZES = [(1, 1), (2, 2), (2, 1), (1, 2), (3, 2), (2, 3), (3, 3)]


class Case(NamedTuple):
    model: dict
    Q0: np.ndarray
    R0: np.ndarray
    T: np.ndarray | None  # an ensemble has none

    @property
    def keys(self):
        """The tables [model] and [start]."""
        teachers = {} if self.T is None else {"T": self.T.tolist()}
        return self.model | teachers, {"Q0": self.Q0.tolist(), "R0": self.R0.tolist()}


def draw_case(rng, sizes=SIZES, extreme=True):
    def choose_one(*options):
        return options[rng.integers(len(options))]

    def draw_log_uniform(low, high):
        return float(10 ** rng.uniform(low, high))

    def draw_magnitude(low, high, wide):
        return (
            draw_log_uniform(*wide)
            if extreme and rng.random() < 0.2
            else draw_log_uniform(low, high)
        )

    rule, (K, M) = choose_one("ar", "ar", "ensemble", "sgd", "sgd"), choose_one(*sizes)
    if rule == "ensemble":
        R_B = choose_one(1.0, 0.0, rng.uniform(-1, 1), 1 - draw_log_uniform(-12, -1))
        model = {"rule": rule, "teachers": choose_one(1, 2, 3, 10), "R_B": R_B}
        model |= {
            "q": choose_one(R_B**2, 1.0, rng.uniform(R_B**2, 1)),
            "eta": draw_magnitude(-2, 0.5, (-9, 9)),
        }
        model |= {"kappa": choose_one(0.0, 0.0, np.inf, draw_log_uniform(-8, 1))}
        model |= {"margin": choose_one("field", "normalized")}
        length = draw_magnitude(-1, 1, (-8, 8))
        cosine = choose_one(0.0, 1.0, -1.0, rng.uniform(-1, 1), 1 - draw_log_uniform(-12, -1))
        return Case(model, np.array([[length**2]]), np.array([[length * cosine]]), None)
    model = {"rule": rule, "K": K, "M": M}
    if rule == "ar":
        model |= {
            "L": choose_one(1, 2, 3, 5),
            "lam": choose_one(0.0, *[draw_magnitude(-2, 0, (-6, 4))] * 7),
        }
        if K == M == 1:
            model["signal"] = choose_one("hidden-instance", "average", "any-error")
        if rng.random() < 0.3:
            model |= {"student_scale": 1 / K, "teacher_scale": 1 / M}
    else:
        model |= {
            "activation": choose_one("erf", "relu", "linear"),
            "eta": draw_magnitude(-1.5, 0.7, (-6, 2)),
        }
        model |= {"noise": choose_one(0.0, 0.0, draw_log_uniform(-8, 0))}
        model |= {"weight_decay": choose_one(0.0, 0.0, draw_log_uniform(-8, 0))}
    # Whole numbers times powers of two, so that a singular start is so to the last bit.
    B = np.eye(M, M + K)
    if rng.random() < 0.5:
        copies = B[[0] * M] * rng.choice([1, -1], (M, 1))
        B = choose_one(B * rng.integers(1, 4, (M, 1)), B + rng.integers(-2, 3, B.shape) / 8, copies)
    J = choose_one(
        np.eye(K, M + K, M),
        np.eye(K, M + K, M) + np.eye(K, M + K) * 2.0 ** -rng.integers(1, 50),
        rng.integers(-8, 9, (K, M + K)) / 8,
        rng.integers(-8, 9, (K, M + K)) / 8,
    )
    for k in range(K):
        if rng.random() < 0.25:
            near = B[k % M] + J[k] * 2.0 ** -rng.integers(3, 16)
            J[k] = choose_one(B[k % M], -B[k % M], J[0], -J[0], 2 * J[0], 0 * J[0], near)
    if rng.random() < 0.08:
        J = B[np.arange(K) % M].copy()
    if extreme and rng.random() < 0.15:
        J, B = J * 2.0 ** rng.integers(-20, 20), B * 2.0 ** choose_one(0, rng.integers(-12, 12))
    return Case(model, J @ J.T, J @ B.T, B @ B.T)


def permute_units(case, rng):
    students, teachers = rng.permutation(len(case.Q0)), rng.permutation(case.R0.shape[1])
    T = None if case.T is None else case.T[teachers][:, teachers]
    return Case(case.model, case.Q0[students][:, students], case.R0[students][:, teachers], T)


def rescale_case(case, rng):
    """Return a case whose ε_g is a known multiple of this one's, and that factor; None for erf."""
    model, (c, t) = dict(case.model), 4.0 ** rng.integers(-15, 15, 2)
    if model["rule"] == "ensemble":
        model["eta"] *= c
        model["kappa"] *= c if model["margin"] == "field" else 1
        return Case(model, case.Q0 * c * c, case.R0 * c, None), 1.0
    if model["rule"] == "ar":
        c = c if model.get("signal", "hidden-instance") == "hidden-instance" else 1.0
        model["lam"] *= c
        for key, size in (("student_scale", "K"), ("teacher_scale", "M")):
            model[key] = model.get(key, model[size] ** -0.5) * c**0.5
        return Case(model, case.Q0 * c * c, case.R0 * c * t, case.T * t * t), c
    if model["activation"] != "erf":
        model["noise"] *= c
        return Case(model, case.Q0 * c * c, case.R0 * c * c, case.T * c * c), c * c
    return None
