# FORWARD
import sys

import coursekit.timeline

sys.modules[__name__] = coursekit.timeline
