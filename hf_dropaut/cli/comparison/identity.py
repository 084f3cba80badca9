"""What a finished run must share with today's to be reused: its flags and its files."""

from pathlib import Path
from typing import Any

from hf_dropaut.errors import DropAutError
from hf_dropaut.saved.checksum import file_hash

from .. import migrations
from ..training.arguments import PATHS, resolved_recipe
from ..training.settings import TrainSettings


def changed_settings(settings: TrainSettings) -> dict[str, Any]:
    """Return those that differ from the defaults. Paths count by their last part, so a folder of runs can move."""
    defaults = resolved_recipe(TrainSettings(task="classification")) | migrations.UNSTORED
    recipe = resolved_recipe(settings)
    always = ("variant", "rate_if_zero") if settings.dropaut().uses_rate_if_zero else ("variant",)
    changed = {name: value for name, value in recipe.items() if value != defaults[name] or name in always}
    return changed | {name: Path(changed[name]).name for name in PATHS if name in changed}


def hash_files(settings: TrainSettings) -> dict[str, str]:
    paths = {name: Path(getattr(settings, name)) for name in PATHS if getattr(settings, name)}
    return {name: file_hash(path) for name, path in paths.items() if path.is_file()}


def check_same_run(title: str, run: dict[str, Any], settings: TrainSettings, files: dict[str, str]) -> None:
    otherwise = "another --output_dir, or --overwrite_output_dir"
    then = migrations.settings_of_run(run["settings"])
    now = changed_settings(settings)
    for name in sorted(then | now):
        if then.get(name) != now.get(name):
            value = then.get(name, "at its default")
            raise DropAutError(f"{title} was run with --{name} {value}. Use the same flags, {otherwise}.")
    for name, checksum in run.get("files", {}).items():
        if files.get(name, checksum) != checksum:
            raise DropAutError(f"--{name} has changed since the run {title}. Use the file as it was, {otherwise}.")
