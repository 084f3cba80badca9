"""What `from_pretrained` must not let pass, and what it must initialise, in a patched model."""

import warnings
from collections.abc import Collection
from typing import Any

from torch import nn

from .. import skipping
from ..errors import DropAutError, first_few
from ..layers import AutoDropout, LevelDropout
from ..layers.config import DropAutConfig
from ..layers.element import INFERENCE_STAMP
from ..layers.kinds import TOKEN
from ..sites.modules import lookup
from ..sites.resolve import backbone_path
from .attach import SLOT, slot_of
from .configs import came_with_checkpoint, read_record
from .given_rates import obey_given_rates

_HEAD_DEPENDENT = ("pooler", "mask_token", slot_of(TOKEN), skipping.SLOT)  # backbone tensors that differ by task head


def finish_loading(model: Any, info: Any) -> None:
    """Check the tensors against a patched checkpoint, or start the sites afresh on a stock one."""
    layers = {path: module for path, module in model.named_modules() if isinstance(module, LevelDropout)}
    added = [(path, m) for path, m in model.named_modules() if isinstance(m, LevelDropout | skipping.TokenScorers)]
    ours = {f"{path}.{name}" for path, module in added for name in module.state_dict()}
    missing = set(info.missing_keys)
    resized = {key for key, *_ in info.mismatched_keys}
    stray = {key for key in info.unexpected_keys if _has_host(model, key)}
    if stray:
        raise DropAutError(
            f"The checkpoint has dropout sites that this config lacks: {first_few(sorted(stray), 3)}. "
            "Load it with its own config. To patch it differently, call export_plain on it first."
        )
    if (came_with_checkpoint(model.config) or ours - missing) and (lost := _required(model, missing)):
        raise DropAutError(
            f"Tensors are missing from this patched checkpoint: {first_few(sorted(lost), 3)}. "
            "Load it with its own config, or restore the weights file if it is damaged."
        )
    for path, layer in layers.items():
        new = {key.removeprefix(f"{path}.") for key in missing | resized if key.startswith(f"{path}.")}
        if resized:  # the vectors were fitted to other weights
            new.add("scale")
        layer.reset_parameters(new)
        if isinstance(layer, AutoDropout) and not layer.level.is_meta:
            layer.accept_stamp(layer.get_buffer(INFERENCE_STAMP))
    obey_given_rates(model)
    if scorers := skipping.scorers_of(model):
        if missing or resized:  # they are absent, or were fitted to other weights
            scorers.reset_parameters()
        scorers.check()
    if ours <= missing:
        warn_if_outputs_change(read_record(model.config).settings)
    info.missing_keys -= ours  # new sites on a stock checkpoint are what the user asked for


def warn_if_outputs_change(settings: DropAutConfig | None) -> None:
    """Warn that paper mode changes what trained weights compute."""
    if settings and settings.mode == "paper":
        when = "inference" if settings.scaling == "test" else "training"
        warnings.warn(
            f"mode='paper' starts with drop rates near 0.5, which changes this pretrained model's outputs in {when}. "
            "The default mode starts from the model's own rates and leaves its predictions unchanged.",
            stacklevel=3,
        )


def _has_host(model: Any, key: str) -> bool:
    """Whether the key belongs to a site on a module that this model has, and not on another task's head.

    Only element sites count, since the other kinds cannot change a prediction.
    """
    host, *inside = key.split(f".{SLOT}.")
    prefix = model.base_model_prefix
    paths = (host, host.removeprefix(f"{prefix}."), f"{prefix}.{host}")
    return bool(inside) and any(not isinstance(lookup(model, path), nn.Identity | None) for path in paths)


def _required(model: Any, missing: Collection[str]) -> list[str]:
    """Return the missing keys that should be there: all for the class that was saved, else the backbone's."""
    if model.config.architectures == [type(model).__name__] and came_with_checkpoint(model.config):
        return [key for key in missing if "pooler" not in key or backbone_path(model)]
    return [key for key in missing if _in_backbone(model, key) and not any(part in key for part in _HEAD_DEPENDENT)]


def _in_backbone(model: Any, key: str) -> bool:
    classifier = getattr(model.base_model, "pretrained_cfg", {}).get("classifier")  # timm keeps it in the backbone
    backbone = backbone_path(model)
    return not backbone or (key.startswith(f"{backbone}.") and not key.startswith(f"{backbone}.{classifier}."))
