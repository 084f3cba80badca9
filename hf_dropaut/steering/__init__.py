"""From the gap between held-out and training loss to the model's dropout. This package knows no trainer."""

from .controller import Reading
from .run import Run
from .session import Steering

__all__ = ["Reading", "Run", "Steering"]
