"""The error for faults that the user can mend."""


class HloserveError(ValueError):
    """Bad input. The message names the thing, its value and the way out, and needs no traceback."""
