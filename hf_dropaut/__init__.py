"""Automatic dropout for Hugging Face models: patch one line, train once.

Importing this package also lets the Auto classes and `pipeline()` load patched models.
"""

from .errors import DropAutError
from .inference import export_plain, fit_scale_vectors, mc_predict
from .integrations.trainer import DropAutCallback
from .layers import BottleneckDropAut, DropAut, UnitsDropAut
from .layers.config import DropAutConfig
from .patch import patch_config, patch_model
from .steering import RateSteering, drop_rates

__version__ = "0.1.0"

__all__ = [
    "BottleneckDropAut",
    "DropAut",
    "DropAutCallback",
    "DropAutConfig",
    "DropAutError",
    "RateSteering",
    "UnitsDropAut",
    "drop_rates",
    "export_plain",
    "fit_scale_vectors",
    "mc_predict",
    "patch_config",
    "patch_model",
]
