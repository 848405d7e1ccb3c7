"""A process of a RankPool that has the test device, and uses it if ON_TEST_DEVICE is set."""

import ctypes
import os
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
LIBRARY = ROOT / "build/libhost_device_plug_in.so"


def main():
    sys.path.insert(0, str(ROOT / "tests/python"))
    import rank_pool

    import samestep
    from samestep import _native  # noqa: F401  It loads torch.
    from samestep._run import preparation as _preparation

    device = ctypes.CDLL(str(LIBRARY))
    device.count_launches.restype = ctypes.c_int64
    device.seal_memory()
    _preparation.choose_device = lambda *_: (
        "privateuseone" if os.environ["ON_TEST_DEVICE"] else "cpu"
    )
    train = samestep.train

    def train_and_count(*arguments):
        device.set_memory_bytes(ctypes.c_int64(int(os.environ["TEST_DEVICE_MIB"]) << 20))
        before = device.count_launches()
        run = train(*arguments)
        run.metrics[-1]["launches"] = device.count_launches() - before
        return run

    samestep.train = train_and_count
    rank_pool.serve()


if __name__ == "__main__":
    main()
