"""Failures that a command reports as a message instead of a traceback."""


class CommandError(Exception):
    """The command could not do its job."""

    exit_status = 1


class UsageError(CommandError):
    """The options cannot work together, or on this machine."""

    exit_status = 2  # As argparse's own errors.
