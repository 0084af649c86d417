# FORWARD
import sys

from coursekit.runtime import failures

sys.modules[__name__] = failures
