"""Import paths of version 0.1. See `patch`, `sites` and `integrations`."""

import importlib
import sys

from ..patch import patch_config, patch_model

__all__ = ["patch_config", "patch_model"]

_MOVED = {"api": "patch", "sites": "sites.site", "install": "sites.attach", "holders": "inference.scale_sites"}
_MOVED |= {name: f"sites.{name}" for name in ("discovery", "resolve", "table")}
_MOVED |= {name: f"integrations.transformers.{name}" for name in ("classes", "configs", "loading", "models", "record")}
for _old, _new in _MOVED.items():
    globals()[_old] = sys.modules[f"{__name__}.{_old}"] = importlib.import_module(f"hf_dropaut.{_new}")
