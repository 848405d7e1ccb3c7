"""What a run leaves on disk, and what it shows while it works."""

from samestep._logging.progress import Progress
from samestep._logging.run_folder import RunFolder

__all__ = ["Progress", "RunFolder"]
