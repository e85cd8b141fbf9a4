"""Which of gpupool's three forms is under test. Workers import this, so it stays light."""

import os
import sys

WINDOWS = sys.platform == "win32"
PORTABLE = not WINDOWS and os.environ.get("GPUPOOL_PORTABLE") == "1"
FORKED = not (WINDOWS or PORTABLE)

# By how much to stretch a wait that may include the start of several workers, each importing torch.
SLOWNESS = 1 if FORKED else 3
