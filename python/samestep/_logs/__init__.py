"""A run's output: the console, log files, TensorBoard, W&B, gates and the HTML report."""

from samestep._logs.progress import Progress
from samestep._logs.run_folder import RunFolder

__all__ = ["Progress", "RunFolder"]
