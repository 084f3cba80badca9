"""An import path of version 0.1. See `commands.predict`."""

from ..commands.predict import predict

__all__ = ["predict"]
