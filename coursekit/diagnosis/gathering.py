# FORWARD
import sys

import coursekit.diagnosis.inputs
from coursekit.diagnosis.inputs import *  # noqa: F403

sys.modules[__name__] = coursekit.diagnosis.inputs
