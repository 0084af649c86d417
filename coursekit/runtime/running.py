# FORWARD
import sys

from coursekit.runtime import runner

sys.modules[__name__] = runner
