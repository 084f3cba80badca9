"""What follows training: scale vectors, a temperature, and the files of a finished run."""

from collections.abc import Mapping
from dataclasses import asdict
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
from accelerate import PartialState
from torch import distributed, nn

from hf_dropaut.inference import Calibration, calibrate, fit_scale_vectors
from hf_dropaut.inference.rates import unit_statistics
from hf_dropaut.inference.scale import TRAINING_ROWS
from hf_dropaut.inference.scale_sites import scale_layers
from hf_dropaut.layers import named_layers
from hf_dropaut.patching.models import refresh_guards

from ..data.batching import load_batches, ordered_batches, spread_batch
from ..reporting.kept_tokens import draw_kept_tokens
from ..reporting.plots import draw_plots
from ..storage.folders import plain_if_foldable, write_model_folder
from ..storage.ownership import staged
from ..storage.sentence_transformers import copy_sentence_transformers_files
from .command_run import validation_batches
from .settings import TrainSettings
from .setup import Data

PROBE_EXAMPLES = 64  # that rates and activations are measured on
LEAST_FITTED_ROWS = 4096


def rows_trained(data: Data, settings: TrainSettings) -> int:
    """About how many examples training read. What follows it is kept to a small share of that."""
    step = settings.per_device_train_batch_size * settings.gradient_accumulation_steps * PartialState().num_processes
    return step * (settings.max_steps or 0) or round((settings.num_train_epochs or 3) * len(data.train.labels))


def fit_once(model: Any, data: Data, settings: TrainSettings, **options: Any) -> dict[str, Any]:
    """Fit scale vectors in the main process, and give every process the result. `options` beat the flags."""
    batch_size = settings.eval_batch_size
    options = {
        "method": settings.scale_method,
        "before_calibration": settings.calibrates,
        "keep_scale_vectors": settings.keep_scale_vectors,
        **options,
    }
    shared: list[Any] = [None]
    # NCCL gives up on a process after ten minutes, and a fit can take longer.
    is_alone = PartialState().num_processes == 1
    waiting_room: Any = None if is_alone else distributed.new_group(backend="gloo", timeout=timedelta(days=7))
    if PartialState().is_main_process:
        rng = np.random.default_rng(settings.seed)
        # A quarter of the rows that training read costs a twelfth of it. Many classes need more.
        wanted = min(max(rows_trained(data, settings) // 4, 128 * len(data.classes), LEAST_FITTED_ROWS), TRAINING_ROWS)
        rows = rng.permutation(len(data.train.labels))[: None if options["method"] == "paper" else wanted]
        batches = ordered_batches(data.train, batch_size, rows)
        train = load_batches(data.train, [batches[index] for index in rng.permutation(len(batches))])
        validation = load_batches(data.validation, ordered_batches(data.validation, batch_size))
        shared = [fit_scale_vectors(model, train, validation, progress=True, **options)]
    if waiting_room is not None:
        distributed.broadcast_object_list(shared, group=waiting_room)
    (report,) = shared
    for name, layer in scale_layers(model, list(report.vectors), spread_batch(data.validation, 2)).items():
        layer.set_scale(report.vectors[name])
    refresh_guards(model)
    return {
        "sites": list(report.vectors),
        "epoch": report.epoch,
        "validation_before": asdict(report.before),
        "validation_after": asdict(report.after),
        "validation_fitted": asdict(report.fitted),
        "summary": str(report),
    }


def calibrate_on_validation(model: nn.Module, data: Data, batch_size: int, seed: int) -> Calibration:
    """Fold a temperature into a model whose run is over, in every process."""
    return calibrate(model, validation_batches(data.validation, batch_size, seed))


def write_run(
    folder: Path,
    model: Any,
    data: Data,
    results: Mapping[str, Any],
    texts: Mapping[str, str],
    history: Mapping[str, Any],
    batch_size: int,
    *,
    patched: bool,
    source: str | None = None,
) -> None:
    """Write a loadable model with its card, its plots and `texts`, which are further files by name.

    The model is saved as its export, unless it cannot be folded or is to stay `patched`. If it is the model saved
    as `source`, it keeps that one's sentence-transformers files.
    """
    print("Writing the model, its card and its plots", flush=True)
    rates, activations = unit_statistics(model, spread_batch(data.validation, min(PROBE_EXAMPLES, batch_size)))
    vectors = {name: layer.scale.cpu() for name, layer in named_layers(model).items() if layer.scaled}
    plain = None if patched else plain_if_foldable(model.cpu())  # the device need not hold both
    with staged(folder) as stage:
        for name, text in texts.items():
            (stage / name).write_text(text, encoding="utf-8")
        if source is not None:
            copy_sentence_transformers_files(source, stage)
        draw_plots(stage, history, rates, activations, vectors, results.get("reliability", ()))
        draw_kept_tokens(stage, model, data.processor)
        write_model_folder(stage, data.task, model, data.processor, results, plain=plain)
