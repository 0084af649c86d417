# FORWARD
import sys

import coursekit.exercises.harness
from coursekit.exercises.harness import *  # noqa: F403

sys.modules[__name__] = coursekit.exercises.harness
