# FORWARD
import sys

import coursekit.exercises.exercise
from coursekit.exercises.exercise import *  # noqa: F403

sys.modules[__name__] = coursekit.exercises.exercise
