# FORWARD
import sys

import coursekit.exercises.harness

sys.modules[__name__] = coursekit.exercises.harness
