"""Automatic dropout for Hugging Face models: patch one line, train once.

Importing this package also lets the Auto classes and `pipeline()` load patched models.
"""

import os
import sys

from .config import DropAutConfig
from .errors import DropAutError

# Our own command imports what it needs as it goes, so that `hf-dropaut --help` does not wait for PyTorch.
if not sys.argv or os.path.basename(sys.argv[0]) not in ("hf-dropaut", "hf-dropaut.exe"):
    from .callback import DropAutCallback
    from .inference import export_plain, fit_scale_vectors, mc_predict
    from .layers import BottleneckDropAut, DropAut, UnitsDropAut
    from .patching import patch_config, patch_model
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
