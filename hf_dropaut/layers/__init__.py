"""The maths of automatic dropout. This package depends on PyTorch alone."""

from .base import AutoDropout
from .lookup import named_layers
from .variants import BottleneckDropAut, DropAut, UnitsDropAut, build_layer

__all__ = ["AutoDropout", "BottleneckDropAut", "DropAut", "UnitsDropAut", "build_layer", "named_layers"]
