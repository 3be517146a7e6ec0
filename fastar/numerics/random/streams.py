"""SFC64 (Doty-Humphrey, PractRand), with one generator in each lane of a vector.

A stream is an array whose rows are the state words a, b, c and counter, with a column per lane. A
generator's output stays in its own lane, so the lanes may belong to different replicas.
"""

from enum import IntEnum

import numpy as np

from fastar.numerics.arrays import Singles, Words
from fastar.numerics.jit.compilation import inline, kernel, routine
from fastar.numerics.jit.vector import LANES, Vector, convert, reinterpret, split_words
from fastar.numerics.jit.views import view_chunks, view_lanes

STREAM_SHAPE = (4, LANES)
_HALF_WORD_COUNT = 2 * LANES  # 32-bit halves in one output of all generators
_WARM_UP_COUNT = 12  # outputs discarded after seeding, as the generator's author does

Generators = tuple[Vector, Vector, Vector, Vector]  # the rows of a stream


class StreamPurpose(IntEnum):
    """The part of a stream's key that separates the streams of one seed and one replica."""

    START, FRAME, PATTERNS, RETRIES, TESTS, ERROR, FLOW, FLOW_ERROR, PILOT = range(9)


@inline
def _step_generator(a: Vector, b: Vector, c: Vector, counter: Vector) -> tuple[Vector, ...]:
    """Return an output and the next `a`, `b` and `c`, for scalars or vectors."""
    word = a + b + counter
    rotated = (c << np.uint64(24)) | (c >> np.uint64(40))
    return word, b ^ (b >> np.uint64(11)), c + (c << np.uint64(3)), rotated + word


@inline
def draw_lane_uniform(stream: Words, lane: int) -> float:
    """Return a uniform double in (0, 1), advancing only the generator in `lane` of `stream`."""
    word, stream[0, lane], stream[1, lane], stream[2, lane] = _step_generator(
        stream[0, lane], stream[1, lane], stream[2, lane], stream[3, lane]
    )
    stream[3, lane] += np.uint64(1)
    return word_to_uniform(word)


@inline
def word_to_uniform(word: Vector) -> Vector:
    """Return a double in (0, 1) from the high 52 bits of `word`, a scalar or a vector."""
    return (convert(word >> np.uint64(12), np.float64) + 0.5) * 2.0**-52


@inline
def draw_words(stream: Words) -> Vector:
    """Return one 64-bit output of each generator of `stream`."""
    state = view_lanes(stream)
    word, state[0], state[1], state[2] = _step_generator(state[0], state[1], state[2], state[3])
    state[3] += 1
    return word


@inline
def load_generators(stream: Words) -> Generators:
    """Return the state of `stream`, for a loop to keep in registers until `store_generators`."""
    state = view_lanes(stream)
    return state[0], state[1], state[2], state[3]


@inline
def store_generators(stream: Words, generators: Generators) -> None:
    """Write the state `generators` back to `stream`."""
    state = view_lanes(stream)
    state[0], state[1], state[2], state[3] = generators


@inline
def draw_bits(generators: Generators) -> tuple[Vector, Generators]:
    """Return the low and then the high halves of an output of `generators`, and their new state."""
    word, a, b, c = _step_generator(*generators)
    return split_words(word), (a, b, c, generators[3] + 1)


@inline
def fill_bits(stream: Words, out: Singles) -> None:
    """Fill `out`, whose size is a multiple of `2 * LANES`, with random bits from `stream`."""
    generators, chunks = load_generators(stream), view_chunks(out, _HALF_WORD_COUNT)
    for i in range(len(chunks)):
        bits, generators = draw_bits(generators)
        chunks[i] = reinterpret(bits, np.float32)
    store_generators(stream, generators)


@inline
def _mix_bits(z: np.uint64) -> np.uint64:
    """Return the SplitMix64 hash of `z` (Steele, Lea and Flood 2014), which is a bijection."""
    z += np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> np.uint64(31))


@routine
def seed_stream(
    stream: Words, seed: int, purpose: int, owner: int, substream: int, is_shared: bool
) -> None:
    """Seed `stream` from the key (`seed`, `purpose`, `owner`, `substream`).

    Different keys give different states. `owner` is the index of a replica or a repeat. If
    `is_shared`, lane w belongs to `owner + w`. Otherwise all lanes belong to `owner`.
    """
    for lane in range(LANES):
        a = _mix_bits(np.uint64(seed))
        b = _mix_bits(
            a ^ np.uint64((owner + lane * is_shared) << 8 | purpose << 4 | lane * (not is_shared))
        )
        c = _mix_bits(b ^ np.uint64(substream))
        stream[0, lane], stream[1, lane], stream[2, lane], stream[3, lane] = a, b, c, 1
    for _ in range(_WARM_UP_COUNT):
        draw_words(stream)


@kernel
def seed_streams(
    streams: Words, seed: int, purpose: int, first_owner: int, is_shared: bool
) -> None:
    """Seed `streams` for consecutive owners from `first_owner`: `LANES` each if `is_shared`."""
    for i in range(len(streams)):
        seed_stream(
            streams[i], seed, purpose, first_owner + i * (LANES if is_shared else 1), 0, is_shared
        )
