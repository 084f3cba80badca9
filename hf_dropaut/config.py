"""An import path of version 0.1. See `layers.config`."""

from .errors import check_choice
from .layers.config import DEFAULT_RATE, MODES, NETWORK_VARIANTS, SCALINGS, STEERED_RANGE, VARIANTS, DropAutConfig

__all__ = [
    "DEFAULT_RATE",
    "MODES",
    "NETWORK_VARIANTS",
    "SCALINGS",
    "STEERED_RANGE",
    "VARIANTS",
    "DropAutConfig",
    "check_choice",
]
