"""Automatic dropout for Hugging Face models: one line, one run, and no rate to search for.

Importing this package also lets the Auto classes and `pipeline()` load patched models.
"""

from .comparison import Verdict, compare
from .errors import DropAutError
from .inference import Calibration, calibrate, drop_rates, export_plain, fit_scale_vectors, mc_predict
from .layers import BottleneckDropAut, DropAut, UnitsDropAut
from .layers.config import DropAutConfig
from .methods.dropout import Reading
from .methods.head_start import HeadStart, start_head
from .patching.patch import patch_config, patch_model
from .saved.load import load
from .steering import Steering
from .trainers.one_line import steer

__version__ = "0.2.0"

__all__ = [
    "BottleneckDropAut",
    "Calibration",
    "DropAut",
    "DropAutConfig",
    "DropAutError",
    "HeadStart",
    "Reading",
    "Steering",
    "UnitsDropAut",
    "Verdict",
    "calibrate",
    "compare",
    "drop_rates",
    "export_plain",
    "fit_scale_vectors",
    "load",
    "mc_predict",
    "patch_config",
    "patch_model",
    "start_head",
    "steer",
]
