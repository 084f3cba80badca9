"""An import path of version 0.1. See `reporting.sharing`."""

from ..reporting.sharing import LEARNED_FILE, export, push

__all__ = ["LEARNED_FILE", "export", "push"]
