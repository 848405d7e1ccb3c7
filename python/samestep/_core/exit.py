"""Makes Samestep's own processes exit quickly."""

import atexit
import gc
import sys


def skip_last_collection() -> None:
    """Python would spend seconds at exit collecting torch's and transformers' objects."""
    atexit.register(_freeze)


def _freeze() -> None:
    if "triton" not in sys.modules:  # Its bindings report every uncollected object as a leak.
        gc.freeze()
