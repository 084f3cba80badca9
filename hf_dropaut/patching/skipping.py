"""The token-skipping networks of a patched model: adding them, and building them again from its record."""

import warnings
from dataclasses import replace

from torch import nn

from ..skipping import Plan, attach, networks_of, plan_for, why_not
from .record import Record


def install_skipping(model: nn.Module, record: Record) -> Record:
    """Attach the networks that the record lists or asks for. Return the record of what the model then has.

    A new request that the model cannot meet is an error. Stored networks that it cannot use are left out.
    """
    request = record.settings.skip_tokens if record.settings else False
    if networks := networks_of(model):
        return replace(record, skipping=networks.plan)
    if record.skipping is None:
        return replace(record, skipping=attach(model, plan_for(model, request)).plan) if request else record
    if (reason := _why_not_use(model, record.skipping)) is None:
        attach(model, record.skipping)
        return record
    warnings.warn(f"This model will read all tokens, although it was saved skipping: {reason}.", stacklevel=2)
    return replace(record, skipping=None, settings=record.settings and replace(record.settings, skip_tokens=False))


def _why_not_use(model: nn.Module, stored: Plan) -> str | None:
    if reason := why_not(model):
        return reason
    return None if plan_for(model, True).depth == stored.depth else "it has another number of blocks"
