"""The ways in which Samestep fails. Their messages are written for the user."""

from samestep._core.terminal import printable


class _Printable(Exception):
    """Messages quote users' text, and reach a terminal in any caller's traceback."""

    def __str__(self) -> str:
        return printable(super().__str__())


class InputError(_Printable, ValueError):
    """A recipe, data file or model was refused before any work. Exit status 2."""


class NotFound(InputError):
    """A model or a file is not to be had on this machine. Internal: `plan` goes on without it."""


class RunError(_Printable, RuntimeError):
    """A run began and could not go on. Exit status 1."""


class LostContact(RunError):
    """Another rank has gone. Internal: the user is given a RunError that says which, and why."""
