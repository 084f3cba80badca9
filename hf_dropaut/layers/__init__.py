"""The maths of automatic dropout, as pure functions and thin modules. This package depends on PyTorch alone."""

from .element import AutoDropout
from .level import LevelDropout
from .lookup import all_layers, named_layers
from .variants import BottleneckDropAut, DropAut, UnitsDropAut, build_layer

__all__ = [
    "AutoDropout",
    "BottleneckDropAut",
    "DropAut",
    "LevelDropout",
    "UnitsDropAut",
    "all_layers",
    "build_layer",
    "named_layers",
]
