"""Fixed points, flow fields and thresholds, for any rule with a flow."""

from fastar.analysis.fixed_points import FixedPoints
from fastar.analysis.flow_field import FlowField
from fastar.analysis.threshold import Threshold

__all__ = ["FixedPoints", "FlowField", "Threshold"]
