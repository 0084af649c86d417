"""From what a cluster's tools print to what is wrong with it, why, and what to run next (chapter 13)."""

from coursekit.diagnosis.diagnosing import Diagnosis, diagnose
from coursekit.diagnosis.findings import Finding
from coursekit.diagnosis.samples import SAMPLES, mystery, sample

__all__ = ["SAMPLES", "Diagnosis", "Finding", "diagnose", "mystery", "sample"]
