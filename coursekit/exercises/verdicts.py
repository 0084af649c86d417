# FORWARD
import sys

import coursekit.exercises.exercise

sys.modules[__name__] = coursekit.exercises.exercise
