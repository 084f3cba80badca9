"""The one exception for bad input."""


class DropAutError(ValueError):
    """A mistake that the caller can mend. The message names the cause and the remedy."""
