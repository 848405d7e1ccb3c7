"""Loads the C++ engine, which works only with the torch that it was built against."""

import torch  # Also loads the libraries that the engine links to.

from samestep._built_with import TORCH as _BUILT_WITH


def check_torch(installed: str, built_with: str) -> None:
    wanted = built_with.split(".")[:2]
    if installed.split(".")[:2] != wanted:
        raise ImportError(
            f"Samestep was built against torch {built_with}, but torch {installed} is installed. "
            f"Either run `pip install 'torch=={'.'.join(wanted)}.*'`, or rebuild Samestep against "
            "this torch with `pip install --no-build-isolation` and its source."
        )


check_torch(torch.__version__, _BUILT_WITH)

from samestep import _engine as engine  # noqa: E402

__all__ = ["engine"]
