"""SIMD arithmetic on N-vectors, which are zero-padded to whole chunks.

The functions that take several vectors are register-blocked: each chunk of a pattern is loaded and
converted to double precision once for all its products. Their counts are compile-time constants at
each call, so the compiler removes the operations on unused vectors.
"""

from fastar.numerics.jit.compilation import inline
from fastar.numerics.jit.vector import Vector, to_double
from fastar.numerics.jit.vector_math import sum_lanes, sum_lanes_of_each
from fastar.numerics.jit.views import View, view_registers

FourVectors = tuple[Vector, Vector, Vector, Vector]
FourSteps = tuple[float, float, float, float]
FourViews = tuple[View, View, View, View]


@inline
def dot(u: View, v: View) -> float:
    """Return `u`·`v`. Two accumulators hide the latency of the additions."""
    even = odd = 0.0
    for i in range(len(u) // 2):
        even, odd = even + u[2 * i] * v[2 * i], odd + u[2 * i + 1] * v[2 * i + 1]
    if len(u) % 2:
        even += u[len(u) - 1] * v[len(u) - 1]
    return sum_lanes(even + odd)


@inline
def dot2(a: View, b: View, xi: View) -> tuple[float, float]:
    """Return `a`·`xi` and `b`·`xi`, from one pass over `xi`."""
    first = second = 0.0
    for i in range(len(xi)):
        first, second = first + a[i] * xi[i], second + b[i] * xi[i]
    return sum_lanes(first), sum_lanes(second)


@inline
def dot4(a: View, b: View, c: View, d: View, xi: View) -> tuple[float, float, float, float]:
    """Return the inner products of `a`, `b`, `c` and `d` with `xi`, from one pass over `xi`."""
    first = second = third = fourth = 0.0
    for i in range(len(xi)):
        first, second = first + a[i] * xi[i], second + b[i] * xi[i]
        third, fourth = third + c[i] * xi[i], fourth + d[i] * xi[i]
    return sum_lanes(first), sum_lanes(second), sum_lanes(third), sum_lanes(fourth)


@inline
def scale_and_add(target: View, scale: float, coefficient: float, source: View) -> None:
    """Set `target` = `scale` × `target` + `coefficient` × `source`."""
    if scale != 1:
        for i in range(len(target)):
            target[i] = scale * target[i] + coefficient * to_double(source[i])
    elif coefficient != 0:
        for i in range(len(target)):
            target[i] += coefficient * to_double(source[i])


@inline
def clear_vector(vector: View) -> None:
    """Set `vector` to zero."""
    for i in range(len(vector)):
        vector[i] = 0.0


@inline
def dot_4x4(
    vectors: FourViews, xi: FourViews, pattern_count: int
) -> tuple[FourVectors, tuple[Vector, Vector, Vector]]:
    """Return the fields of four `vectors` on the patterns `xi`, and the patterns' overlaps.

    Each result has one lane per pattern, and `pattern_count` is 3 or 4. Overlap l is that of
    `xi[l]` with the later patterns, and is 0 in the other lanes.
    """
    (a, b, c, d), inputs = _view_registers(vectors), _view_registers(xi)
    zero = 0 * to_double(inputs[0][0])
    A = B = C = D = first = second = third = zero, zero, zero, zero
    for i in range(len(a)):
        z = _load_chunks(inputs, i)
        A, B = _add_products(A, a[i], z), _add_products(B, b[i], z)
        C, D = _add_products(C, c[i], z), _add_products(D, d[i], z)
        first, second = _add_products(first, z[0], z), _add_products(second, z[1], z)
        third = _add_products(third, z[2], z)
    fields = (
        _reduce_sums(A, 0, pattern_count),
        _reduce_sums(B, 0, pattern_count),
        _reduce_sums(C, 0, pattern_count),
        _reduce_sums(D, 0, pattern_count),
    )
    overlaps = (
        _reduce_sums(first, 1, pattern_count),
        _reduce_sums(second, 2, pattern_count),
        _reduce_sums(third, 3, pattern_count),
    )
    return fields, overlaps


@inline
def add_steps_4x4(
    J: View,
    k: int,
    student_count: int,
    steps: View,
    first_pattern: int,
    xi: FourViews,
    pattern_count: int,
) -> None:
    """Add `steps[first_pattern + l, j]` × `xi[l]` to `student_count` students j from `k` on.

    The steps are added in the order of l. `student_count` is 2 or 4, and `pattern_count` is 3 or 4.
    Indices beyond `J` repeat the last student, which is then written again with the same values.
    """

    def get_student(j: int) -> tuple[View, FourSteps]:
        j = min(j, len(J) - 1)
        return J[j], (
            steps[first_pattern, j],
            steps[first_pattern + 1, j],
            steps[first_pattern + 2, j],
            steps[first_pattern + 3, j],
        )

    a, A = get_student(k)
    b, B = get_student(k + 1)
    c, C = get_student(k + 2)
    d, D = get_student(k + 3)
    for i in range(len(a)):
        z = _load_chunks(xi, i)  # all loads precede the stores, since the students may alias
        new_a, new_b = _add_steps(a[i], A, z, pattern_count), _add_steps(b[i], B, z, pattern_count)
        if student_count > 2:
            new_c = _add_steps(c[i], C, z, pattern_count)
            new_d = _add_steps(d[i], D, z, pattern_count)
            c[i], d[i] = new_c, new_d
        a[i], b[i] = new_a, new_b


@inline
def _view_registers(views: FourViews) -> FourViews:
    a, b, c, d = views
    return view_registers(a), view_registers(b), view_registers(c), view_registers(d)


@inline
def _load_chunks(xi: FourViews, i: int) -> FourVectors:
    return to_double(xi[0][i]), to_double(xi[1][i]), to_double(xi[2][i]), to_double(xi[3][i])


@inline
def _add_products(sums: FourVectors, v: Vector, z: FourVectors) -> FourVectors:
    return sums[0] + v * z[0], sums[1] + v * z[1], sums[2] + v * z[2], sums[3] + v * z[3]


@inline
def _reduce_sums(sums: FourVectors, first_lane: int, pattern_count: int) -> Vector:
    """Return the total of `sums[l]` in lane l, for `first_lane` ≤ l < `pattern_count`; else 0."""
    return sum_lanes_of_each(
        (
            sums[0] if first_lane <= 0 else 0.0,
            sums[1] if first_lane <= 1 else 0.0,
            sums[2] if first_lane <= 2 else 0.0,
            sums[3] if pattern_count > 3 else 0.0,
        )
    )


@inline
def _add_steps(J: Vector, steps: FourSteps, z: FourVectors, pattern_count: int) -> Vector:
    J = J + steps[0] * z[0] + steps[1] * z[1] + steps[2] * z[2]
    return J + steps[3] * z[3] if pattern_count > 3 else J
