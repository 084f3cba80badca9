"""An import path of version 0.1. See `commands.scale`."""

from ..commands.scale import ScaleSettings, rescale

__all__ = ["ScaleSettings", "rescale"]
