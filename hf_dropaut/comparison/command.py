"""An import path of version 0.1. See `commands.compare`."""

from ..commands.compare import CompareSettings, compare

__all__ = ["CompareSettings", "compare"]
