"""Automatic dropout for Hugging Face models: one line, one run, and no rate to search for.

Importing this package also lets the Auto classes and `pipeline()` load patched models.
"""

from typing import TYPE_CHECKING, Any

from .errors import DropAutError
from .inference import drop_rates, export_plain, fit_scale_vectors, mc_predict
from .layers import BottleneckDropAut, DropAut, UnitsDropAut
from .layers.config import DropAutConfig
from .patching.patch import patch_config, patch_model
from .steering import RateSteering, Reading, Steering
from .trainers.one_line import steer

if TYPE_CHECKING:
    from .trainers.callback import DropAutCallback

__version__ = "0.1.0"

__all__ = [
    "BottleneckDropAut",
    "DropAut",
    "DropAutCallback",
    "DropAutConfig",
    "DropAutError",
    "RateSteering",
    "Reading",
    "Steering",
    "UnitsDropAut",
    "drop_rates",
    "export_plain",
    "fit_scale_vectors",
    "mc_predict",
    "patch_config",
    "patch_model",
    "steer",
]


def __getattr__(name: str) -> Any:
    if name != "DropAutCallback":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from .trainers.callback import DropAutCallback  # Trainer's modules load PEFT and more

    return DropAutCallback
