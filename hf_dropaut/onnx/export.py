"""`export_onnx`: the file in full precision, and one in int8 if it passes the guard."""

import os
import time
from collections.abc import Iterable
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import nn

from ..batches import count_rows
from ..errors import DropAutError
from ..progress import with_progress
from ..skipping.fit import MAX_ROWS, MIN_ROWS, sampled, tensor_model
from ..skipping.guard import Judgement, unjudged_note
from ..skipping.trial import MOST_SEARCHED_ROWS, Trial
from .graph import Classifier, write_graph
from .origin import model_checksum, record_origin
from .runtime import QUANTIZATIONS, OnnxModel, quantize

FULL, QUANTIZED = "onnx/model.onnx", "onnx/model_quantized.onnx"  # the Hub's usual names


@dataclass(frozen=True)
class OnnxFile:
    name: str  # its path in the folder
    agreement: float | None = None  # the share of the rows on which it answers as the model does on all tokens in fp32
    milliseconds: float | None = None  # for each row, in the batches as given, with PyTorch's number of threads
    quantized: str | None = None  # which layers are in int8, if any

    def __str__(self) -> str:
        precision = f"int8 in {self.quantized}" if self.quantized else "fp32"
        figures = f": {self.agreement:.1%} agreement, {self.milliseconds:.3g} ms a row" if self.milliseconds else ""
        return f"{self.name} ({precision}){figures}."


@dataclass(frozen=True)
class OnnxExport:
    """What `export_onnx` wrote.

    Attributes:
        rows: How many the files were measured on. With none, they have no figures.
        same_means: What counted as the same answer, with any tolerance.
        unjudged: The classes that the model predicted for too few rows to judge each on its own.
        reason: Why there is no int8 file, as a phrase for a user. None if there is one.
    """

    files: tuple[OnnxFile, ...]
    rows: int = 0
    same_means: str = ""
    unjudged: tuple[str, ...] = ()
    reason: str | None = None

    def __str__(self) -> str:
        lines = [*map(str, self.files), *([f"There is no int8 file: {self.reason}."] if self.reason else [])]
        if self.rows:
            agreement = f"Agreement is {self.same_means} as on all tokens in fp32, on {self.rows:,} rows."
            lines.append(f"{agreement} {unjudged_note(self.unjudged)}".strip())
        return "\n".join(lines)


def require_onnx() -> None:
    if missing := [name for name in ("onnx", "onnxruntime", "onnxscript") if find_spec(name) is None]:
        raise DropAutError(
            f"Exporting to ONNX needs {', '.join(missing)}. Run `pip install '.[onnx]'` in a clone of hf_dropaut, "
            "or `pip install onnx onnxruntime onnxscript`."
        )


def export_onnx(model: nn.Module, folder: str | os.PathLike[str], batches: Iterable[Any] | Any = None) -> OnnxExport:
    """Write `folder/onnx/model.onnx`, with the model's skipping and scale vectors inside. The model is not changed.

    The file takes any number of rows and tokens, under the names that the tokenizer or processor gives them, and
    returns `logits`. It replaces both files of an earlier export. If it fails, nothing is written.

    Args:
        model: A stock or patched classifier or regressor, or a `CrossEncoder`. Any LoRA adapter is merged in.
        folder: Save the tokenizer or processor there first, since it gives the inputs' names and an image's size.
        batches: A few hundred rows that were not trained on, as for `fit_skipping`. With them it also writes
            `model_quantized.onnx` in int8, if that passes the guard of `fit_skipping` against the model on all tokens.
            With labels, a file also passes if they show it to be no worse.
    """
    require_onnx()
    folder = Path(folder)
    if any(path.exists() and not path.is_dir() for path in (folder, folder / "onnx")):
        raise DropAutError(f"{folder / 'onnx'} cannot be a folder, since a file is in the way. Name another folder.")
    sample = [] if batches is None else list(sampled(batches, MAX_ROWS))
    if batches is not None and (rows := sum(map(count_rows, sample))) < MIN_ROWS:
        raise DropAutError(f"The batches hold {rows} rows, and judging takes at least {MIN_ROWS}. Give a few hundred.")

    nearest = next(path for path in (folder, *folder.absolute().parents) if path.is_dir())
    with torch.inference_mode(False), torch.no_grad(), TemporaryDirectory(".partial", ".", nearest) as name:
        stage = Path(name)
        (stage / "onnx").mkdir()
        classifier = Classifier(tensor_model(model), folder, sample[0] if sample else None)
        write_graph(classifier, stage / FULL)
        result = OnnxExport((OnnxFile(FULL),), reason="it takes some rows to check one on")
        if sample:
            trial = Trial(classifier, sample, classifier.read, is_local=True)
            trial.add_rare_classes(sampled(batches, MOST_SEARCHED_ROWS))
            result = _with_int8(stage, trial)
        checksum = model_checksum(tensor_model(model))
        for file in result.files:
            record_origin(stage / file.name, checksum)
        (folder / "onnx").mkdir(parents=True, exist_ok=True)
        for earlier in (FULL, QUANTIZED):
            _remove(folder / earlier)
        for path in (stage / "onnx").iterdir():
            path.replace(folder / "onnx" / path.name)
    return result


def _with_int8(stage: Path, trial: Trial) -> OnnxExport:
    """Try the quantisations from the fastest on, and keep the first that passes."""
    guard = trial.guard
    full, judgement = _measure(stage, FULL, None, trial)
    facts = (guard.rows, str(guard.answers), guard.unjudged)
    if not judgement.loses_little:
        return OnnxExport((full,), *facts, "skipping alone changes too many answers. Fit it with a lower share")
    reason = "the model has no linear layers that int8 suits"
    for layers, is_chosen in QUANTIZATIONS.items():
        if quantize(stage / FULL, stage / QUANTIZED, is_chosen):
            file, judgement = _measure(stage, QUANTIZED, layers, trial)
            if judgement.loses_little:
                return OnnxExport((full, file), *facts)
            reason = f"int8 changes too many answers, in all rows or in one class ({judgement.agreement:.1%} agreement)"
            _remove(stage / QUANTIZED)
    return OnnxExport((full,), *facts, reason)


def _measure(stage: Path, name: str, layers: str | None, trial: Trial) -> tuple[OnnxFile, Judgement]:
    served = OnnxModel(stage / name)
    served(trial.batches[0])  # which allocates its memory
    start = time.perf_counter()
    logits = trial.joined([served(batch) for batch in with_progress(trial.batches, f"Checking {name}", unit="batch")])
    milliseconds = 1000 * (time.perf_counter() - start) / len(logits)
    judgement = trial.guard.judge(logits)
    return OnnxFile(name, judgement.agreement, milliseconds, layers), judgement


def _remove(path: Path) -> None:
    for file in (path, path.with_name(f"{path.name}.data")):
        file.unlink(missing_ok=True)
