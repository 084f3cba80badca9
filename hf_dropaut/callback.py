"""An import path of version 0.1. See `integrations.trainer`."""

from .integrations.trainer import DropAutCallback

__all__ = ["DropAutCallback"]
