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
from .onnx import OnnxExport, export_onnx
from .patching.patch import patch_config, patch_model
from .saved.load import load
from .skipping import all_tokens
from .skipping.fit import SkippingFit, fit_skipping
from .skipping.picture import plot_kept_tokens
from .steering import Steering
from .trainers.one_line import steer

__version__ = "0.4.0"

__all__ = [
    "BottleneckDropAut",
    "Calibration",
    "DropAut",
    "DropAutConfig",
    "DropAutError",
    "HeadStart",
    "OnnxExport",
    "Reading",
    "SkippingFit",
    "Steering",
    "UnitsDropAut",
    "Verdict",
    "all_tokens",
    "calibrate",
    "compare",
    "drop_rates",
    "export_onnx",
    "export_plain",
    "fit_scale_vectors",
    "fit_skipping",
    "load",
    "mc_predict",
    "patch_config",
    "patch_model",
    "plot_kept_tokens",
    "start_head",
    "steer",
]
