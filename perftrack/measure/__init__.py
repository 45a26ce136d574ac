"""Measurements of one call on the current device. Nothing here knows about asv or git."""

import os

# torch's profiler would log two lines for every trace.
os.environ.setdefault("KINETO_LOG_LEVEL", "6")
