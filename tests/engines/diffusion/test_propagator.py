"""The truncated series of the propagator, against SciPy."""

import numpy as np
import pytest
from scipy.integrate import quad_vec
from scipy.linalg import expm

from fastar.engines.diffusion.propagator import (
    Propagator,
    allocate_matrices,
    compute_phi_functions,
    integrate_covariance,
)
from fastar.numerics.cancellation import CancellationFlag
from fastar.numerics.jit.compilation import kernel

SIZE = 3


@kernel
def propagate(propagator, h, start_rate, end_rate, cancellation, covariance):
    compute_phi_functions(propagator, h, cancellation)
    integrate_covariance(propagator, h, start_rate, end_rate, cancellation, covariance)


@pytest.mark.parametrize("h", [0.01, 0.45, 5.0, 200.0])
def test_exponentials_and_covariance_are_within_their_truncation_errors(h):
    A = np.array([[-2.0, 0.1, 0.0], [0.3, -0.5, 0.2], [0.0, 0.1, -0.1]])
    roots = np.random.default_rng(0).standard_normal((2, SIZE, SIZE))
    start_rate, end_rate = roots @ roots.mT
    propagator, padded = Propagator.zeros(SIZE), allocate_matrices(SIZE, 3)
    propagator.A[:, :SIZE], padded[:2, :, :SIZE] = A, (start_rate, end_rate)
    propagate(propagator, h, padded[0], padded[1], CancellationFlag.create(), padded[2])

    # The first block row of this exponential holds φ_0(hA) to φ_4(hA).
    augmented = np.eye(5 * SIZE, k=SIZE)
    augmented[:SIZE, :SIZE] = h * A
    expected = np.hsplit(expm(augmented)[:SIZE], 5)
    assert np.abs(propagator.phi[..., :SIZE] - expected).max() < 1e-8

    def integrand(age):
        return expm(age * A) @ (end_rate + (start_rate - end_rate) * age / h) @ expm(age * A).T

    covariance = quad_vec(integrand, 0, h)[0]
    assert np.abs(padded[2, :, :SIZE] - covariance).max() < 1e-3 * np.abs(covariance).max()
