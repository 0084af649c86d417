# FORWARD
from coursekit.publishing.execution import write_scripts

__all__ = ["write_scripts"]
