"""Figures of results. Nothing here imports pyplot or leaves matplotlib's rcParams changed."""

from fastar.plots.curves import draw_curves, draw_order_parameters, draw_power_law, draw_quantity
from fastar.plots.exits import draw_exit_times
from fastar.plots.figure import make_figure, new_figure, save_figure, write_figure
from fastar.plots.flow import draw_fixed_points, draw_flow_field
from fastar.plots.optimum import draw_best_curve, draw_schedule
from fastar.plots.summaries import draw_final_error, draw_threshold

__all__ = [
    "draw_best_curve",
    "draw_curves",
    "draw_exit_times",
    "draw_final_error",
    "draw_fixed_points",
    "draw_flow_field",
    "draw_order_parameters",
    "draw_power_law",
    "draw_quantity",
    "draw_schedule",
    "draw_threshold",
    "make_figure",
    "new_figure",
    "save_figure",
    "write_figure",
]
