# FORWARD
import sys

from coursekit.runtime import forkserver

sys.modules[__name__] = forkserver
