# FORWARD
import sys

from coursekit.runtime import errors

sys.modules[__name__] = errors
