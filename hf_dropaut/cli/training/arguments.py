"""Settings from recipes and flags, and back to a command line."""

import argparse
import difflib
import json
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import yaml
from transformers import HfArgumentParser

from hf_dropaut.cli import OneLineParser
from hf_dropaut.errors import DropAutError

from .. import migrations
from ..ignored_flags import ignored_settings
from .settings import TrainSettings

RECIPES = Path(__file__).parent.parent / "recipes"
RECIPE_FILE = "recipe.yaml"

# A flag on the left makes the recipe's values on the right meaningless.
_DISPLACES = {
    "train_file": ("dataset_name", "dataset_config_name", "hub_dataset_id"),
    "dataset_name": ("train_file", "validation_file", "test_file", "dataset_config_name", "hub_dataset_id"),
    "model_name_or_path": ("model_type", "config_overrides"),
    "model_type": ("model_name_or_path",),
    "warmup_ratio": ("warmup_steps",),
    "num_train_epochs": ("max_steps",),
}
# These say what to do with one run, not how to train. They are left out of saved recipes and cards.
HOUSEKEEPING = (
    "output_dir",
    "overwrite_output_dir",
    "resume_from_checkpoint",
    "save_steps",
    "save_total_limit",
    "report_to",
    "dataloader_num_workers",
    "push_to_hub",
    "hub_model_id",
    "hub_private_repo",
    "public",
    "patched",
)
PATHS = ("dataset_name", "train_file", "validation_file", "test_file", "model_name_or_path")


class Parser(OneLineParser, HfArgumentParser):
    def __init__(self, dataclass: type, prog: str) -> None:
        HfArgumentParser.__init__(self, dataclass, prog=prog, description=dataclass.__doc__, allow_abbrev=False)

    def given(self, argv: Sequence[str]) -> dict[str, Any]:
        """The values that `argv` sets, and no defaults."""
        names = [field.name for field in fields(self.dataclass_types[0])]
        unset = argparse.Namespace(**dict.fromkeys(names, ...))
        parsed, unknown = self.parse_known_args(argv, unset)
        if unknown:
            close = difflib.get_close_matches(unknown[0].partition("=")[0], [f"--{name}" for name in names], 1)
            self.error(f"{unknown[0]} is unknown" + (f" (did you mean {close[0]}?)" if close else ""))
        return {name: value for name, value in vars(parsed).items() if value is not ...}


def parse_settings(argv: Sequence[str]) -> TrainSettings:
    return settings_from(Parser(TrainSettings, "hf-dropaut train").given(argv))


def settings_from(flags: Mapping[str, Any]) -> TrainSettings:
    settings = TrainSettings(**overridden(read_recipe(flags["recipe"]) if "recipe" in flags else {}, flags))
    if settings.output_dir is None and settings.recipe:
        settings.output_dir = str(Path("runs") / Path(settings.recipe).stem)
    settings.check()
    return settings


def overridden(recipe: Mapping[str, Any], flags: Mapping[str, Any]) -> dict[str, Any]:
    displaced = {name for given in flags for name in _DISPLACES.get(given, ())}
    return {name: value for name, value in recipe.items() if name not in displaced} | dict(flags)


def recipe_names() -> list[str]:
    return sorted(path.stem for path in RECIPES.glob("*.yaml"))


def read_recipe(name: str) -> dict[str, Any]:
    """The recipe's settings. They pass through the flags' parser, and so get the same types and checks."""
    path = RECIPES / f"{name}.yaml" if name in recipe_names() else Path(name)
    if not path.is_file():
        raise DropAutError(f"--recipe {name} is neither a file nor one of {', '.join(recipe_names())}.")
    try:
        values = yaml.safe_load(path.read_bytes())
        if not isinstance(values, dict):
            raise DropAutError("write one `setting: value` on each line.")
        return Parser(TrainSettings, "hf-dropaut train").given(as_flags(migrations.recipe(values)))
    except (yaml.YAMLError, DropAutError) as error:
        raise DropAutError(f"Recipe {name}: {error}") from None


def as_flags(values: Mapping[str, Any]) -> list[str]:
    switches = {field.name for field in fields(TrainSettings) if field.type is bool}
    flags = []
    for name, value in values.items():
        if isinstance(value, list):
            flags += [f"--{name}", *map(str, value or ["none"])]
        elif name == "skip_tokens" and value == "yes":
            flags += [f"--{name}"]
        elif isinstance(value, bool) and name not in switches:  # YAML reads a bare `no` as false
            flags += [f"--{name}", "yes" if value else "no"]
        elif value is not None:
            text = json.dumps(value) if isinstance(value, dict | bool) else str(value)
            flags += [f"--{name}={text}"] if text.startswith("-") else [f"--{name}", text]
    return flags


def resolved_recipe(settings: TrainSettings) -> dict[str, Any]:
    """Every setting that shapes the result. Local paths are made absolute, so that it works from any folder."""
    values = {name: value for name, value in asdict(settings).items() if name not in (*HOUSEKEEPING, "recipe")}
    dropout = settings.dropaut()
    values["variant"] = str(dropout.variant)
    if not dropout.uses_rate_if_zero:
        values["rate_if_zero"] = None
    elif dropout.has_default_variant:  # which the recipe now names
        values["rate_if_zero"] = dropout.rate_if_zero or 0.0
    skip_tokens = str(dropout.skip_tokens)
    values["skip_tokens"] = {"True": "yes", "False": "no"}.get(skip_tokens, skip_tokens)
    return values | {name: str(Path(values[name]).resolve()) for name in PATHS if is_local(values[name])}


def is_local(name: str | None) -> bool:
    return bool(name) and Path(str(name)).exists()


def public_command(settings: TrainSettings) -> str:
    """A command that repeats the run, with local paths cut down to their last part."""
    shipped = settings.recipe if settings.recipe in recipe_names() else None
    recipe, values = read_recipe(shipped) if shipped else {}, resolved_recipe(settings)
    defaults = TrainSettings(**recipe)
    changed = {name: value for name, value in values.items() if value != getattr(defaults, name)}
    changed |= {name: f"path/to/{Path(values[name]).name}" for name in PATHS if is_local(values[name])}
    changed |= {name: values[name] for name in recipe.keys() - overridden(recipe, changed).keys()}
    ignored = ignored_settings(settings)
    changed = {name: value for name, value in changed.items() if name not in ignored}
    return shlex.join(["hf-dropaut", "train", *as_flags({"recipe": shipped, **changed, "output_dir": "runs/repeat"})])
