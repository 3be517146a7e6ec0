"""Specs: parsing, validation, sweeps, and construction of the problem at each sweep point."""

from fastar.runner.spec.document import Document, SpecSource
from fastar.runner.spec.problems import build_problem
from fastar.runner.spec.resolved_settings import build_recorded_spec
from fastar.runner.spec.spec import Spec, load_spec
from fastar.runner.spec.sweep import SweepAxis

__all__ = [
    "Document",
    "Spec",
    "SpecSource",
    "SweepAxis",
    "build_problem",
    "build_recorded_spec",
    "load_spec",
]
