"""What follows training: scale vectors, the one look at the test set, and the files of a finished run."""

from collections.abc import Mapping
from dataclasses import asdict
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from accelerate.utils import set_seed
from torch import distributed

from accelerate import PartialState
from hf_dropaut.inference import drop_rates, fit_scale_vectors, unit_statistics
from hf_dropaut.inference.scale import uniform_scaling
from hf_dropaut.inference.scale_sites import scale_layers
from hf_dropaut.layers import named_layers
from hf_dropaut.patching.models import refresh_guards

from ..data.batching import load_batches, ordered_batches, shuffled_batches, spread_batch
from ..data.splits import stratified_order
from ..reporting.folders import plain_if_foldable, write_model_folder
from ..reporting.ownership import staged
from ..reporting.plots import draw_plots
from .metrics import score
from .setup import Data

MC_EXAMPLES = 2000  # the comparison of inference methods uses at most this many test examples
_PROBE_EXAMPLES = 64


def fit_once(model: Any, data: Data, batch_size: int, seed: int, **options: Any) -> dict[str, Any]:
    """Fit scale vectors in the main process, and give every process the result."""
    shared: list[Any] = [None]
    # NCCL gives up on a process after ten minutes, and a fit can take longer.
    waiting_room: Any = (
        distributed.new_group(backend="gloo", timeout=timedelta(days=7)) if PartialState().num_processes > 1 else None
    )
    if PartialState().is_main_process:
        rng = np.random.default_rng(seed)
        train = load_batches(data.train, shuffled_batches(data.train, batch_size, 1, rng))
        validation = load_batches(data.validation, ordered_batches(data.validation, batch_size))
        shared = [fit_scale_vectors(model, train, validation, **options)]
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
    }


def final_scores(model: Any, data: Data, batch_size: int, mc_samples: int, seed: int) -> dict[str, Any]:
    """Score the finished model. Nothing is chosen from these figures."""
    is_scaled = any(layer.scaled for layer in named_layers(model).values())
    test_score = partial(score, model, data.test, batch_size, data.task)

    def with_and_without(indices: np.ndarray | None) -> dict[str, dict[str, float]]:
        scaled = test_score(indices=indices)
        with uniform_scaling(model):
            uniform = test_score(indices=indices) if is_scaled else scaled
        return {"uniform": uniform, "non_uniform": scaled}

    test = with_and_without(None)
    validation = score(model, data.validation, batch_size, data.task)
    results: dict[str, Any] = {f"validation_{name}": value for name, value in validation.items()}
    results |= {f"test_{name}": value for name, value in test["non_uniform"].items()}
    results["test_uniform"] = test["uniform"]
    results["drop_rates"] = drop_rates(model, spread_batch(data.validation, min(_PROBE_EXAMPLES, batch_size)))
    if not data.task.has_classes:
        return results
    is_large = mc_samples and len(data.test.labels) > MC_EXAMPLES
    indices = stratified_order(data.test.labels, np.random.default_rng(seed))[:MC_EXAMPLES] if is_large else None
    results["inference"] = {"examples": MC_EXAMPLES if is_large else len(data.test.labels), "samples": mc_samples}
    results["inference"] |= with_and_without(indices) if is_large else test
    if mc_samples:
        set_seed(seed + PartialState().process_index)
        results["inference"]["monte_carlo"] = test_score(indices=indices, samples=mc_samples)
    return results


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
) -> None:
    """Write a loadable model with its card, its plots and `texts`, which are further files by name.

    The model is saved as its export, unless it cannot be folded or is to stay `patched`.
    """
    rates, activations = unit_statistics(model, spread_batch(data.validation, min(_PROBE_EXAMPLES, batch_size)))
    vectors = {name: layer.scale.cpu() for name, layer in named_layers(model).items() if layer.scaled}
    plain = None if patched else plain_if_foldable(model.cpu())  # the device need not hold both
    with staged(folder) as stage:
        for name, text in texts.items():
            (stage / name).write_text(text, encoding="utf-8")
        draw_plots(stage, history, rates, activations, vectors)
        write_model_folder(stage, data.task, model, data.processor, results, plain=plain)
