"""The one exception for input that the user can correct."""


class UsageError(ValueError):
    """Bad input. The message names the cause and the cure, so the scripts print it without a traceback."""
