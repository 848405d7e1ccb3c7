"""The ways in which Samestep fails. Their messages are written for the user."""


class InputError(ValueError):
    """A recipe, data file or model was refused before any work. Exit status 2."""


class NotFound(InputError):
    """A model or a file is not to be had on this machine. Internal: `plan` goes on without it."""


class RunError(RuntimeError):
    """A run began and could not go on. Exit status 1."""


class LostContact(RunError):
    """Another rank has gone. Internal: the user is given a RunError that says which, and why."""
