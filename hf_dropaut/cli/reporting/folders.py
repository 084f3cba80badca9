"""The folder of a finished model."""

import json
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hf_dropaut.errors import DropAutError

from ..tasks import Task
from .card import build_card
from .ownership import RESULTS_FILE, check_ours
from .plots import PLOTS

HISTORY_FILE = "history.json"
_MODEL_FILES = (RESULTS_FILE, "config.json", "model.safetensors", "README.md")


def check_replaceable(folder: Path, *, overwrite: bool) -> None:
    check_ours(folder, _MODEL_FILES)
    if not overwrite and (found := next((name for name in _MODEL_FILES if (folder / name).exists()), None)):
        raise DropAutError(f"{folder} already holds a {found}. Choose another folder, or pass --overwrite_output_dir.")


def check_run_folder(folder: Path, processor: Any, *others: str) -> None:
    """With every file that a run writes."""
    with tempfile.TemporaryDirectory() as scratch:
        processor.save_pretrained(scratch)
        check_ours(folder, [*(path.name for path in Path(scratch).iterdir()), *PLOTS, HISTORY_FILE, *others])


def write_model_folder(
    folder: Path,
    task: Task,
    model: Any,
    processor: Any,
    results: Mapping[str, Any],
    *,
    plain: Any = None,
    repo: str | None = None,
    licence: str | None = None,
) -> None:
    """Save `model`, or its export `plain`, with a card that shows whichever plots the folder holds."""
    results = {**results, "license": licence} if licence else results
    (model if plain is None else plain).save_pretrained(folder)
    processor.save_pretrained(folder)
    plots = {name: caption for name, caption in PLOTS.items() if (folder / name).is_file()}
    build_card(task, model, processor, results, plots, is_plain=plain is not None, repo=repo).save(folder / "README.md")
    if "run" in results:
        (folder / RESULTS_FILE).write_text(json.dumps(results, indent=2) + "\n", encoding="utf-8")


def read_results(folder: Path) -> dict[str, Any]:
    """The results of the run that wrote this folder. Empty for a model that was saved some other way."""
    path = folder / RESULTS_FILE
    results = json.loads(path.read_text(encoding="utf-8")) if path.is_file() else {}
    return results if "run" in results and "drop_rates" in results else {}
