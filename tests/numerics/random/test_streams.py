import numpy as np
import pytest
from scipy import stats

from tests.numerics.random import draws

SAMPLE_COUNT = 2**24


def draw_words(stream, count):
    """Return `count` 64-bit outputs of `stream`, indexed by [draw, lane]."""
    low, high = (
        draws.draw_bits(stream, 16 * count).view(np.uint32).reshape(count, 2, 8).swapaxes(0, 1)
    )
    return low.astype(np.uint64) | high.astype(np.uint64) << np.uint64(32)


def test_generator_matches_published_test_vectors():
    """The first outputs of sfc64-testset-1.csv, which NumPy publishes for the seed 0xdeadbeaf."""
    state = np.random.SFC64(0xDEADBEAF).state["state"]["state"]
    expected = [
        0xA475F55FBB6BC638,
        0xB2D594B6C29D971C,
        0x275BC4ECE4484FB1,
        0x569BE72D9B3492FB,
        0x89A5BB9B206A670C,
    ]
    actual = draw_words(np.repeat(state[:, None], 8, axis=1), len(expected))
    assert actual.T.tolist() == [expected] * 8


def test_each_lane_matches_numpy_sfc64():
    stream = draws.create_stream(seed=5)
    generators = [np.random.SFC64() for _ in range(8)]
    for lane, generator in enumerate(generators):
        generator.state = generator.state | {"state": {"state": stream[:, lane].copy()}}
    expected = np.array([generator.random_raw(1000) for generator in generators])
    np.testing.assert_array_equal(draw_words(stream, 1000).T, expected)


def test_different_keys_give_different_generators():
    keys = [(s, p, o) for s in (0, 1, 2**63 - 1) for p in range(8) for o in (0, 1, 2, 10**7)]
    first = np.concatenate([draw_words(draws.create_stream(*key), 1).ravel() for key in keys])
    assert len(set(first.tolist())) == len(first)


def test_lane_of_shared_stream_depends_only_on_its_owner():
    np.testing.assert_array_equal(
        draws.draw_normals(draws.create_stream(owner=0, is_shared=True), 4096)[3::8],
        draws.draw_normals(draws.create_stream(owner=3, is_shared=True), 4096)[0::8],
    )


@pytest.fixture(scope="module")
def z():
    return draws.draw_normals(draws.create_stream(), SAMPLE_COUNT).astype(float)


@pytest.mark.parametrize("order", range(1, 9))
def test_normal_moments(z, order):
    mean, mean_square = stats.norm.moment(order), stats.norm.moment(2 * order)
    assert abs(np.mean(z**order) - mean) < 4 * np.sqrt((mean_square - mean**2) / SAMPLE_COUNT)


def test_normals_pass_chi_square_test(z):
    counts = np.bincount((stats.norm.cdf(z[: 2**22]) * 1000).astype(int), minlength=1000)
    assert stats.chisquare(counts).pvalue > 1e-3


def test_normal_tail_counts():
    stream, thresholds, batch_count = draws.create_stream(seed=1), np.array([3, 4, 4.5, 5, 5.5]), 16
    tail_values = np.concatenate(
        [(z := draws.draw_normals(stream, SAMPLE_COUNT))[abs(z) > 3] for _ in range(batch_count)]
    )
    expected = batch_count * SAMPLE_COUNT * stats.norm.sf(thresholds)
    for sign in (1, -1):
        counts = (sign * tail_values[:, None] > thresholds).sum(axis=0)
        assert np.all(abs(counts - expected) < 4 * np.sqrt(expected))


def test_largest_normal_matches_documented_bound():
    """The all-zero state outputs zero bits first, which give the smallest uniform."""
    z = draws.draw_normals(np.zeros((4, 8), np.uint64), 32)
    assert abs(z[0]) == pytest.approx(np.sqrt(64 * np.log(2)), rel=1e-6)


def compute_max_correlation(columns):
    """Return the largest correlation among `columns` and their squares, in standard errors."""
    is_same_column = np.tile(np.eye(columns.shape[1], dtype=bool), (2, 2))
    correlations = np.corrcoef(np.hstack([columns, columns**2]).T)
    return abs(correlations[~is_same_column]).max() * len(columns) ** 0.5


def test_neighbouring_normals_are_independent(z):
    assert compute_max_correlation(z[: 2**22].reshape(-1, 64)) < 4.8


def test_streams_of_neighbouring_keys_are_independent():
    keys = [(s, p, o) for s in range(3) for p in range(3) for o in range(4)]
    columns = np.transpose([draws.draw_normals(draws.create_stream(*key), 2**17) for key in keys])
    assert compute_max_correlation(columns) < 4.8
    columns[:, 1] += 0.03 * columns[:, 0]
    assert compute_max_correlation(columns) > 4.8


def test_signs_are_unbiased_and_independent():
    signs = draws.draw_signs(draws.create_stream(), 2**22).reshape(-1, 512).astype(float)
    assert set(np.unique(signs)) == {-1, 1}
    assert abs(signs.mean()) < 4 / 2**11
    assert abs(np.corrcoef(signs.T) - np.eye(512)).max() < 5.5 / len(signs) ** 0.5


def test_uniforms_are_uniform_and_never_0_or_1():
    u = draws.draw_uniforms(draws.create_stream(), 2**20)
    assert stats.kstest(u, "uniform").pvalue > 1e-3
    assert 0 < u.min() < u.max() < 1


@pytest.mark.parametrize("dof", [1, 2, 3, 7, 300, 10**6])
def test_chi_has_its_exact_distribution(dof):
    stream = draws.create_stream(seed=dof)
    z, u = draws.draw_normals(stream, 2**20), draws.draw_uniforms(stream, 2**20)
    values = draws.draw_chi(float(dof), z, u, draws.create_stream(purpose=1))
    assert stats.kstest(values, stats.chi(dof).cdf).pvalue > 1e-3
