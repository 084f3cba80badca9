"""The folder of a finished model."""

import json
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ..errors import DropAutError
from ..tasks import Task
from .card import build_card
from .plots import PLOTS

RESULTS_FILE = "results.json"
HISTORY_FILE = "history.json"
_MODEL_FILES = (RESULTS_FILE, "config.json", "model.safetensors", "README.md")


def check_replaceable(folder: Path, *, overwrite: bool) -> None:
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not existing.is_dir():
        raise DropAutError(f"{existing} is a file. Choose a folder for the output.")
    if not overwrite and (found := next((name for name in _MODEL_FILES if (folder / name).exists()), None)):
        raise DropAutError(f"{folder} already holds a {found}. Choose another folder, or pass --overwrite_output_dir.")


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """Write files aside and move them in when all are whole. The results go last: they mark a finished run."""
    stage = folder / ".staged"
    shutil.rmtree(stage, ignore_errors=True)
    stage.mkdir(parents=True)
    try:
        yield stage
        for name in PLOTS:
            (folder / name).unlink(missing_ok=True)
        for path in sorted(filter(Path.is_file, stage.rglob("*")), key=lambda path: path.name == RESULTS_FILE):
            target = folder / path.relative_to(stage)
            target.parent.mkdir(exist_ok=True)
            path.replace(target)
    finally:
        shutil.rmtree(stage)


def write_model_folder(
    folder: Path,
    task: Task,
    model: Any,
    processor: Any,
    results: Mapping[str, Any],
    *,
    plain: Any = None,
    repo: str | None = None,
) -> None:
    """Save `model`, or its export `plain`, with a card that shows whichever plots the folder holds."""
    (model if plain is None else plain).save_pretrained(folder)
    processor.save_pretrained(folder)
    plots = {name: caption for name, caption in PLOTS.items() if (folder / name).is_file()}
    build_card(task, model, processor, results, plots, is_plain=plain is not None, repo=repo).save(folder / "README.md")
    if results:
        (folder / RESULTS_FILE).write_text(json.dumps(results, indent=2) + "\n", encoding="utf-8")


def read_results(folder: Path) -> dict[str, Any]:
    """The results of the run that wrote this folder. Empty for a model that was saved some other way."""
    path = folder / RESULTS_FILE
    results = json.loads(path.read_text(encoding="utf-8")) if path.is_file() else {}
    return results if "run" in results and "drop_rates" in results else {}
