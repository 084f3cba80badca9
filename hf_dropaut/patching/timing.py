"""Noticing a patch that comes too late: after an optimiser or a wrapper took its list of the model's parameters."""

import gc
import warnings
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from ..batches import unwrap
from ..errors import DropAutError


def live_instances(*classes: type) -> list[Any]:
    """The existing objects of these classes and their subclasses. Nothing else leads from a model to its optimiser."""
    family = list(classes)
    for cls in family:
        family += type.__subclasses__(cls)
    return [found for found in gc.get_referrers(*family) if issubclass(type(found), classes)]


def check_not_too_late(model: nn.Module, *, adds_parameters: bool) -> None:
    packages = {cls.__module__.partition(".")[0] for module in model.modules() for cls in type(module).__mro__}
    if "peft" in packages:
        raise DropAutError("This model already has PEFT adapters. Patch it first, then call get_peft_model.")
    if unwrap(model) is not model or any(
        type(m).__name__.startswith(("FSDP", "FullySharded")) for m in model.modules()
    ):
        raise DropAutError(
            f"{type(model).__name__} is already wrapped or sharded. "
            "Patch the model first, before DDP, FSDP, torch.compile or accelerator.prepare."
        )
    if not adds_parameters:
        return
    if _holders(model):
        gc.collect()  # a holder may be garbage that is still waiting to be freed
        holders = _holders(model)
        if any(isinstance(holder, DistributedDataParallel) for holder in holders):
            raise DropAutError("A DistributedDataParallel wrapper already holds this model. Patch first, then wrap it.")
        if holders:
            warnings.warn(
                "An optimizer already holds this model's parameters and will not train the AD networks. "
                "Build the optimizer after patch_model.",
                stacklevel=3,
            )


def _holders(model: nn.Module) -> list[Any]:
    own = set(map(id, model.parameters()))

    def holds(holder: Any) -> bool:
        if isinstance(holder, nn.Module):
            return any(id(parameter) in own for parameter in holder.parameters())
        return any(id(p) in own for group in vars(holder).get("param_groups", ()) for p in group["params"])

    return list(filter(holds, live_instances(Optimizer, DistributedDataParallel)))
