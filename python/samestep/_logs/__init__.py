"""What a run leaves on disk, and what it shows while it works."""

from samestep._logs.progress import Progress
from samestep._logs.run_folder import RunFolder

__all__ = ["Progress", "RunFolder"]
