"""The behaviour of a patched config: the stock config plus a `dropaut` entry.

In memory it keeps the stock `model_type`, so everything keyed by that (checkpoint conversions, PEFT's default
targets) still works. In config.json the type is "hf_dropaut", so an Auto class cannot load the file without us.
"""

import dataclasses
import os
from collections.abc import Iterable
from typing import Any

from transformers import PreTrainedConfig

from ..errors import DropAutError
from .record import Record

MODEL_TYPE = "hf_dropaut"
STOCK_TYPE = "stock_model_type"
ORIGIN = "_dropaut_origin"  # the checkpoint that the config was read from
_CHANGED = "_dropaut_changed_rates"
_GUARDED = "guarded"
_GUARD = (
    "This model's predictions depend on hf_dropaut. Run `import hf_dropaut`, then load it with an Auto class, "
    "or pass config=AutoConfig.from_pretrained(path)."
)


class PatchedConfig:
    """Mixed into a stock config class by `classes.patched_config_class`."""

    stock_class: Any
    model_type: str
    dropaut: dict[str, Any]

    def __init__(self, **fields: Any) -> None:
        saved = dict(fields.pop("dropaut", None) or Record().to_dict())
        fields |= saved.pop(_GUARDED, {})
        for key in ("model_type", STOCK_TYPE):
            fields.pop(key, None)
        Record.from_dict(saved)  # only to check it: a migration may need the model
        self.dropaut = saved
        self.stock_class.__init__(self, **fields)
        forget_changes(self)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        note_changes(self, [name])

    def to_dict(self) -> dict[str, Any]:
        """Where the stock class would predict differently, hide a field behind a message that it fails on."""
        fields = self.stock_class.to_dict(self)
        for key in (ORIGIN, _CHANGED):
            fields.pop(key, None)
        if self.dropaut["changes_inference"] and (name := _guarded_field(self.stock_class, fields)):
            fields["dropaut"][_GUARDED] = {name: fields[name]}
            fields[name] = _GUARD
        return fields

    def to_diff_dict(self) -> dict[str, Any]:
        return self.stock_class.to_diff_dict(self) | {"model_type": MODEL_TYPE, STOCK_TYPE: self.model_type}

    @classmethod
    def get_config_dict(cls, path: str | os.PathLike[str], **options: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        fields, unused = cls.stock_class.get_config_dict(path, **options)
        if fields.get("model_type") == MODEL_TYPE:
            fields |= {"model_type": fields[STOCK_TYPE], ORIGIN: str(path)}
        return fields, unused


def came_with_checkpoint(config: Any) -> bool:
    """Whether the weights being loaded lie beside the file that this patched config was read from."""
    return getattr(config, ORIGIN, None) == config.name_or_path


def note_changes(config: Any, names: Iterable[str]) -> None:
    """Remember those of the fields that may hold a drop rate; see `given_rates`."""
    for name in names:
        may_hold_rate = name == "model_args" or ("drop" in name and "dropaut" not in name)
        if may_hold_rate and hasattr(config, name):
            vars(config)[_CHANGED] = {*changed_rate_fields(config), name}


def changed_rate_fields(config: Any) -> set[str]:
    return vars(config).get(_CHANGED, set())


def forget_changes(config: Any) -> None:
    vars(config).pop(_CHANGED, None)


def forget_patch(config: Any) -> None:
    config.__class__ = config.stock_class
    for key in ("dropaut", ORIGIN, _CHANGED):
        vars(config).pop(key, None)


def read_record(config: Any) -> Record:
    return Record.from_dict(config.dropaut) if isinstance(config, PatchedConfig) else Record()


def stock_type_of(fields: dict[str, Any]) -> str:
    Record.from_dict(fields.get("dropaut") or {})  # a newer format is refused before anything else is read
    if STOCK_TYPE not in fields:
        raise DropAutError(f"The config has no {STOCK_TYPE!r}. Restore the original config.json.")
    return fields[STOCK_TYPE]


def _guarded_field(stock_class: type, fields: dict[str, Any]) -> str | None:
    """A numeric field that the stock class validates. Trainer reads checkpoints' configs with the base class."""
    shared = {field.name for field in dataclasses.fields(PreTrainedConfig)}
    own = [field.name for field in dataclasses.fields(stock_class) if field.name not in shared]
    numeric = [name for name in own if type(fields.get(name)) in (float, int)]
    return min(numeric, key=lambda name: ("drop" not in name, isinstance(fields[name], int)), default=None)
