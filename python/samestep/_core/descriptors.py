"""The limit on open files, whose usual 1024 is too few for a step's episodes or connections."""

import contextlib
import resource

_WANTED = 65536


def raise_open_file_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    allowed = _WANTED if hard == resource.RLIM_INFINITY else hard
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(allowed, _WANTED)), hard))
