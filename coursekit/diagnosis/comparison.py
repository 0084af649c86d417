# FORWARD
import sys

import coursekit.diagnosis.case
from coursekit.diagnosis.case import *  # noqa: F403

sys.modules[__name__] = coursekit.diagnosis.case
