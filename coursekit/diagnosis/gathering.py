# FORWARD
import sys

import coursekit.diagnosis.inputs

sys.modules[__name__] = coursekit.diagnosis.inputs
