"""Steered dropout: from the gap between held-out and training loss to the model's rates."""

from .controller import Reading
from .method import Dropout

__all__ = ["Dropout", "Reading"]
