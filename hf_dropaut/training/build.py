"""An import path of version 0.1. See `training.setup` and `tasks`."""

from typing import Any

from ..tasks import load_trained
from .setup import Data, prepare_data

__all__ = ["Data", "load_classifier", "prepare_data"]


def load_classifier(name: str) -> tuple[Any, Any]:
    return load_trained(name)[1:]
