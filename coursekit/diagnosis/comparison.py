# FORWARD
import sys

import coursekit.diagnosis.case

sys.modules[__name__] = coursekit.diagnosis.case
