"""An import path of version 0.1. See `integrations.trainer`."""

from .integrations.trainer.callback import DropAutCallback

__all__ = ["DropAutCallback"]
