"""Links, accelerators, switches, systems and LLM shapes, each figure with its source; and a user's own cluster."""

from coursekit.specs.catalogue import Table, table, tables
from coursekit.specs.figure import Figure, Status
from coursekit.specs.hardware import Accelerator, Network, System
from coursekit.specs.llms import LLM
from coursekit.specs.lookup import accelerator, llm, system

__all__ = [
    "LLM",
    "Accelerator",
    "Figure",
    "Network",
    "Status",
    "System",
    "Table",
    "accelerator",
    "llm",
    "system",
    "table",
    "tables",
]
