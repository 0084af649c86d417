# FORWARD
import sys

from coursekit.runtime import backend

sys.modules[__name__] = backend
