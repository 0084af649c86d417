"""Lab 13: health checks, and finding a hidden fault."""

from coursekit.exercises.labs.lab13_faults.finder import FINDER
from coursekit.exercises.labs.lab13_faults.health import SETTINGS, VALUES
from coursekit.exercises.labs.lab13_faults.judging import BLAME, CEILING

EXERCISES = (CEILING, BLAME, VALUES, SETTINGS, FINDER)
