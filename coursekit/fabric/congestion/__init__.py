"""What the flow simulator leaves out: colliding hashes, queues and stragglers (chapter 8)."""

from coursekit.fabric.congestion.incast import Incast, simulate_incast
from coursekit.fabric.congestion.odds import (
    chance_of_any,
    collision_slowdown,
    fullest_bin,
    slowest_of,
    straggler_slowdown,
)

__all__ = [
    "Incast",
    "chance_of_any",
    "collision_slowdown",
    "fullest_bin",
    "simulate_incast",
    "slowest_of",
    "straggler_slowdown",
]
