"""Automatic dropout for Hugging Face models: patch one line, train once.

Importing this package also lets the Auto classes and `pipeline()` load patched models.
"""

from .config import DropAutConfig
from .errors import DropAutError
from .layers import BottleneckDropAut, DropAut, UnitsDropAut
from .patching import patch_config, patch_model
from .steering import RateSteering, drop_rates

__version__ = "0.1.0"

__all__ = [
    "BottleneckDropAut",
    "DropAut",
    "DropAutConfig",
    "DropAutError",
    "RateSteering",
    "UnitsDropAut",
    "drop_rates",
    "patch_config",
    "patch_model",
]
