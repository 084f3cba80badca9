"""Moving the dropout rates by the gap between held-out and training loss, and reading them back."""

from .controller import Controller, RateSteering, Reading
from .level_rule import NOISE_BUDGET, STEERING_INTERVAL, TOLERANCE, held_out_size
from .session import Steering

__all__ = [
    "NOISE_BUDGET",
    "STEERING_INTERVAL",
    "TOLERANCE",
    "Controller",
    "RateSteering",
    "Reading",
    "Steering",
    "held_out_size",
]
