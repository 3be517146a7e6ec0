"""Functions for writing rules. Each also runs as plain Python."""

from fastar.toolkit.exponentials import exp, log, sigmoid, softplus, tanh
from fastar.toolkit.scalars import erf, normal_cdf, normal_pdf, owens_t, sgn
from fastar.toolkit.vectors import angle, cosine, length, overlap

__all__ = [
    "angle",
    "cosine",
    "erf",
    "exp",
    "length",
    "log",
    "normal_cdf",
    "normal_pdf",
    "overlap",
    "owens_t",
    "sgn",
    "sigmoid",
    "softplus",
    "tanh",
]
