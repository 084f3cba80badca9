"""Where dropout sites are, how layers get there, and how patched models save and load."""

from .api import patch_config, patch_model

__all__ = ["patch_config", "patch_model"]
