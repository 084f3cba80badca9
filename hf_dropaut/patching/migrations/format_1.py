"""Format version 1, of commit 49df5c5.

Its models do not list the sites that came from the table, so format_1_sites.json keeps that table. Never change it.
"""

import json
from collections.abc import Mapping
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path
from typing import Any

from torch import Tensor

from ...errors import DropAutError
from ...layers import AutoDropout, DropAut
from ...layers.config import DropAutConfig
from ...layers.kinds import DENSE, ELEMENT
from ...sites.resolve import table_sites
from ...sites.site import Site, with_roles
from ...sites.table import Blocks, Row, Rule

_TRAINER_LOSSES = "dropaut_recent_losses"


def record(saved: Mapping[str, Any], model: Any) -> dict[str, Any]:
    """The `dropaut` entry of a config, as version 2 has it. Without a model, the table's sites are left out."""
    settings = saved["settings"] and {**saved["settings"], "kinds": [ELEMENT]}
    found = saved["discovered"]
    sites = []
    if found:
        sites = [Site(**site) for site in found["sites"]]
    elif model is not None:
        sites = _table_sites(model)
    sites = with_roles(sites, DropAutConfig(**settings) if settings else None, DENSE, saved["scale_sites"])
    return {
        "format_version": 2,
        "settings": settings,
        "sites": list(map(asdict, sites)),
        "discovered": bool(found),
        "changes_inference": saved["changes_inference"],
    } | ({"architecture": found["architecture"], "prefix": found["prefix"]} if found else {})


def callback_state(stateful_callbacks: Mapping[str, Any]) -> dict[str, Any]:
    """The controller's state, from what a Trainer's checkpoint holds."""
    return {"losses": stateful_callbacks.get(_TRAINER_LOSSES, []), "history": []}


def add_stored_network(layer: AutoDropout, state_dict: Mapping[str, Tensor], prefix: str, *_: Any) -> None:
    """Before loading, make a "level" layer a "dropaut" one if the file has that network: it was the default."""
    weight = state_dict.get(f"{prefix}weight")
    if layer.has_network or weight is None or weight.shape != (1, layer.width):
        return
    layer.__class__ = DropAut
    layer.settings = replace(layer.settings, variant="dropaut")
    for name, parameter in DropAut(layer.width).to(layer.level.device).named_parameters():
        layer.register_parameter(name, parameter)


def _table_sites(model: Any) -> list[Site]:
    sites = table_sites(model, _rows())
    if sites is None:
        raise DropAutError(f"{type(model).__name__} lacks the sites of this saved model. Load it with an Auto class.")
    return [site for site in sites if site.kind == ELEMENT]


@cache
def _rows() -> dict[str, Row]:
    def entry(saved: dict[str, Any]) -> Any:
        if "rules" in saved:
            return Blocks(saved["pattern"], tuple(map(entry, saved["rules"])), saved["name"])
        return Rule(**saved)

    rows = json.loads(Path(__file__).with_name("format_1_sites.json").read_text(encoding="utf-8"))
    return {key: Row(tuple(map(entry, row["backbone"])), tuple(map(entry, row["heads"]))) for key, row in rows.items()}
