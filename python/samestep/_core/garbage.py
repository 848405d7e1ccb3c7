"""Keeps Python's garbage collector from slowing the start and exit of Samestep's own processes."""

import atexit
import gc
import sys


def collect_less_often() -> None:
    """Importing torch and transformers makes half a million objects that never become garbage.
    Python would spend most of a second scanning them as they load, and seconds more at exit."""
    gc.set_threshold(20_000)
    atexit.register(_freeze)


def _freeze() -> None:
    if "triton" not in sys.modules:  # Its bindings report every uncollected object as a leak.
        gc.freeze()
