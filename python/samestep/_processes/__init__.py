"""The one way to start, watch and stop a child process.

A `Child` is a new interpreter, and a `Fork` a copy of one that has a single thread. Each has its
own process group, which keeps the terminal's Ctrl-C away and lets it be stopped together with
whatever it started. If the parent dies first, the guard stops the group.
"""

from samestep._processes.child import Cancellation, Cancelled, Channel, Child, ChildExited
from samestep._processes.exits import describe_exit, describe_loss, read_tail
from samestep._processes.forks import Fork, ending_forks, in_this_process

__all__ = [
    "Cancellation",
    "Cancelled",
    "Channel",
    "Child",
    "ChildExited",
    "Fork",
    "describe_exit",
    "describe_loss",
    "ending_forks",
    "in_this_process",
    "read_tail",
]
