"""From a number of GPUs to switches, cables, power, cost and throughput (chapter 14)."""

from coursekit.design.cluster import Design, build
from coursekit.design.prices import Prices, read_prices
from coursekit.design.trees import CannotBuild

__all__ = ["CannotBuild", "Design", "Prices", "build", "read_prices"]
