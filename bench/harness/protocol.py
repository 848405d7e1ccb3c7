"""A side's end of the harness. It is started as: python -m sides.NAME RESULT_FILE ARGUMENTS"""

import json
import resource
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any


def serve(main: Callable[..., dict[str, Any]]) -> None:
    """Calls `main` with the harness's arguments, and hands back its result and the peak memory."""
    arguments = json.loads(sys.argv[2])
    arguments.pop("keep_memory", None)  # Already in effect, through the environment.
    result = main(**arguments)
    # On Linux this starts from the parent's size, so the harness itself never imports torch.
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    unit = 1 if sys.platform == "darwin" else 1024
    Path(sys.argv[1]).write_text(json.dumps(result | {"peak_bytes": peak * unit}))
