# FORWARD
from coursekit.runtime.slurm.job import read_slurm_options as read_setting

__all__ = ["read_setting"]
