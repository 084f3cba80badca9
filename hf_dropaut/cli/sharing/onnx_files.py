"""The ONNX files of a model's folder: adding them, and passing on only those that were made from that model."""

import shlex
import shutil
import warnings
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch

from hf_dropaut.errors import DropAutError, brief
from hf_dropaut.onnx import FULL, QUANTIZED, OnnxModel, export_onnx, require_onnx
from hf_dropaut.onnx.origin import is_made_from, model_checksum
from hf_dropaut.progress import with_progress
from hf_dropaut.saved.checksum import file_hash
from hf_dropaut.skipping.answers import LIST_LENGTH
from hf_dropaut.skipping.fit import MIN_ROWS
from hf_dropaut.skipping.trial import MOST_SEARCHED_ROWS

from ..data.batching import Examples, load_batches, ordered_batches
from ..reporting.onnx_section import write_onnx_section
from ..storage.folders import CARD_FILE, load_with_sites, read_results, write_results
from ..storage.ownership import staged
from ..tasks import Task, regression
from ..tasks.base import CLASSIFIER_HEADS


def check_exportable(task: Task) -> None:
    require_onnx()
    if task.heads is not CLASSIFIER_HEADS:
        raise DropAutError(f"--onnx is for a classifier or a regression model, not a {task.noun}. Leave it out.")


def judging_batches(validation: Examples) -> Iterable[Any] | None:
    """A random sample, in small batches, of which `export_onnx` picks some. None if the rows are too few to judge."""
    rows = np.random.default_rng(0).permutation(len(validation.labels))[:MOST_SEARCHED_ROWS]
    return load_batches(validation, ordered_batches(validation, LIST_LENGTH, rows)) if len(rows) >= MIN_ROWS else None


def add_onnx(folder: Path, batches: Iterable[Any] | None, test: Examples | None = None) -> None:
    """Export the model that `folder` holds, as it loads, and add the files to its card and its results."""
    print("Exporting to ONNX", flush=True)
    try:
        task, model, processor = load_with_sites(str(folder))
        with staged(folder, replaces_all=False) as stage:
            export = export_onnx(model, stage, batches)
            print(export, flush=True)
            described = asdict(export)
            for file in described["files"]:
                file["sha256"] = file_hash(stage / file["name"])
                file["test"] = None if test is None else _score(stage / file["name"], task, test)
            results = read_results(folder) | {"onnx": described}
            shutil.copyfile(folder / CARD_FILE, stage / CARD_FILE)
            write_onnx_section(stage / CARD_FILE, task, model.config, processor, results, repo=None)
            write_results(stage, results, folder)
            for earlier in (folder / QUANTIZED, folder / f"{QUANTIZED}.data"):  # the new export may have none
                earlier.unlink(missing_ok=True)
    except Exception as error:
        retry = shlex.join(["hf-dropaut", "export", str(folder), f"{folder.resolve()}-onnx", "--onnx"])
        raise DropAutError(
            f"The model is saved in {folder}, but its ONNX export failed: {brief(error, 400).rstrip('.')}. "
            f"To try again: {retry}"
        ) from error


def _score(path: Path, task: Task, test: Examples) -> dict[str, float]:
    served, rows = OnnxModel(path), []
    batches = load_batches(test, ordered_batches(test, LIST_LENGTH))
    for batch in with_progress(batches, f"Scoring {path.name} on the test set", len(batches), "batch"):
        logits, labels = served(batch), batch["labels"]
        if task is regression.TASK:
            rows.append(torch.column_stack([logits, labels]).double())
        else:
            rows.append(task.measure(torch.nn.Identity(), {"input": logits, "labels": labels}, 0))
    scores = task.summarise(torch.cat(rows).numpy())
    metric = task.metrics[task.headline]
    print(f"{metric.title} of {path.name}: {scores[task.headline]:{metric.style}} on test", flush=True)
    return scores


def current_onnx_files(folder: Path, model: Any) -> list[str]:
    """Those that were made from `model`, with any files of their weights. A warning names the others."""
    found = [name for name in (FULL, QUANTIZED) if (folder / name).is_file()]
    checksum = model_checksum(model) if found else ""
    current = [name for name in found if is_made_from(folder / name, checksum)]
    if others := [name for name in found if name not in current]:
        warnings.warn(
            f"{folder}: leaving out {' and '.join(others)}, which cannot be shown to come from this model's weights. "
            "hf-dropaut export --onnx writes new ONNX files.",
            stacklevel=2,
        )
    return [*current, *(f"{name}.data" for name in current if (folder / f"{name}.data").is_file())]
