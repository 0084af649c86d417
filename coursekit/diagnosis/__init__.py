"""From what a cluster's tools print to what is wrong with it, why, and what to run next (chapter 13).

`triage` reads the `inputs` into a `case`, which also says what `hardware` they show. The `rules` and the `baseline`
turn that into `findings`.
"""

from coursekit.diagnosis.findings import Finding
from coursekit.diagnosis.samples import SAMPLES, mystery, sample
from coursekit.diagnosis.triage import Diagnosis, diagnose

__all__ = ["SAMPLES", "Diagnosis", "Finding", "diagnose", "mystery", "sample"]
