"""Wrappers that make the random generators callable from Python."""

import numba
import numpy as np

from fastar.numerics.jit.vector import LANES, to_double
from fastar.numerics.jit.views import view_chunks
from fastar.numerics.random import streams, variates
from fastar.numerics.random.variates import compute_chi_constants, transform_to_chi


def create_stream(seed=0, purpose=0, owner=0, is_shared=False):
    """Return a stream seeded with the key (`seed`, `purpose`, `owner`)."""
    stream = np.zeros((1, *streams.STREAM_SHAPE), np.uint64)
    streams.seed_streams(stream, seed, int(purpose), owner, is_shared)
    return stream[0]


def _make_draw_function(fill):
    """Return `draw(stream, count)`, which returns a new array that `fill` has filled."""
    compiled = numba.njit(lambda stream, out: fill(stream, out))

    def draw(stream, count):
        out = np.empty(count, np.float32)
        compiled(stream, out)
        return out

    return draw


draw_bits = _make_draw_function(streams.fill_bits)
draw_normals = _make_draw_function(variates.fill_normal)
draw_uniforms = _make_draw_function(variates.fill_uniform)
draw_signs = _make_draw_function(variates.fill_signs)
draw_lane_uniform = numba.njit(lambda stream, lane: streams.draw_lane_uniform(stream, lane))


@numba.njit
def draw_chi(dof, z, u, retry_stream):
    """Return χ variates with `dof` degrees of freedom from the normals `z` and the uniforms `u`."""
    out = np.empty(len(z))
    for i in range(len(z) // LANES):
        normal, uniform = to_double(view_chunks(z, LANES)[i]), view_chunks(u, LANES)[i]
        view_chunks(out, LANES)[i] = transform_to_chi(
            compute_chi_constants(dof), normal, uniform, retry_stream
        )
    return out
