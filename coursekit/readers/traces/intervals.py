# FORWARD
import sys

import coursekit.timeline
from coursekit.timeline import *  # noqa: F403

sys.modules[__name__] = coursekit.timeline
