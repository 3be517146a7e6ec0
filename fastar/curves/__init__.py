"""Analysis of a result's learning curves: slopes, power laws, plateaus and means over replicas."""

from fastar.curves.matching import matched_overlaps
from fastar.curves.plateau import exit_times, median_exit, plateau_level
from fastar.curves.power_law import PowerLaw, fit_power_law, local_slope
from fastar.curves.replicas import mean_and_spread
from fastar.curves.report import summary

__all__ = [
    "PowerLaw",
    "exit_times",
    "fit_power_law",
    "local_slope",
    "matched_overlaps",
    "mean_and_spread",
    "median_exit",
    "plateau_level",
    "summary",
]
