"""An import path of version 0.1. See `layers.element`."""

from .element import AutoDropout
from .level import PATIENCE

__all__ = ["PATIENCE", "AutoDropout"]
