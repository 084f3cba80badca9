"""`train`: one run, from settings to a finished folder."""

import hashlib
import json
from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from accelerate import Accelerator
from torch import nn

from hf_dropaut.errors import DropAutError
from hf_dropaut.onnx import require_onnx
from hf_dropaut.saved.checksum import weights_checksum
from hf_dropaut.steering import Steering

from ..data.report import describe_reading
from ..data.splits import with_validation_in_train
from ..ignored_flags import changed_flags, check_none_ignored
from ..sharing.hub import ensure_repo
from ..sharing.onnx_files import add_onnx, check_exportable, judging_batches
from ..sharing.publish import push
from ..storage.disk import locked, needing_room
from ..storage.folders import HISTORY_FILE, RESULTS_FILE, check_replaceable, check_run_folder
from ..storage.ownership import check_not_replaced
from . import checkpoints
from .arguments import PATHS, RECIPE_FILE, is_local, resolved_recipe
from .checkpoints import DATA_CONTENT, GIVEN, RESUME_WITH_ROOM, Checkpoints
from .defaults import with_defaults
from .facts import describe_methods, describe_optimisation, describe_run
from .finish import fit_once, write_run
from .fit import RETRAIN, fit, start_accelerator
from .scores import final_scores
from .settings import TrainSettings, split_commas
from .setup import Setup, set_up

# These can change on resuming without changing the trained weights.
_FREE_ON_RESUME = (
    *PATHS,
    *("header", "sheet", "txt_format", "text_column", "label_column"),  # the digest checks what they read
    "per_device_eval_batch_size",
    "gradient_checkpointing",
    "no_scale_vectors",
    "keep_scale_vectors",
    "no_calibration",
    "no_average",
    "scale_method",
    "mc_samples",
    "onnx",
    "torch_compile",
    "hub_dataset_id",
    "license",
)


def train(settings: TrainSettings, typed: Collection[str] = ()) -> dict[str, Any] | None:
    """Train, score and save. The main process returns the contents of results.json, and the others None.

    `typed` names the settings that came from the command line, each of which must have an effect.
    """
    settings.check()
    if settings.output_dir is None:
        raise DropAutError("Say where the model should go with --output_dir.")
    if settings.onnx:
        require_onnx()
    folder = Path(settings.output_dir)
    accelerator = start_accelerator(folder, settings.mixed_precision, split_commas(settings.report_to) or ())
    with ExitStack() as stack:
        if accelerator.is_main_process:
            stack.enter_context(locked(folder))
        checkpoint = checkpoints.find_checkpoint(settings.resume_from_checkpoint, folder)
        _check_output_dir(folder, overwrite=settings.overwrite_output_dir, resume=bool(settings.resume_from_checkpoint))
        check_not_replaced(folder, [getattr(settings, name) for name in PATHS], settings.model_name_or_path)
        work = checkpoints.work_folder(folder, checkpoint, RETRAIN, is_finished=(folder / RESULTS_FILE).exists())
        accelerator.wait_for_everyone()  # all have looked at the folder before it changes
        if accelerator.is_main_process:
            stack.enter_context(checkpoints.as_latest_run(work, folder, checkpoint))
        return _train_in(folder, work, checkpoint, settings, typed, accelerator)


def _train_in(
    folder: Path,
    work: Path,
    checkpoint: Path | None,
    settings: TrainSettings,
    typed: Collection[str],
    accelerator: Accelerator,
) -> dict[str, Any] | None:
    given = changed_flags(settings)
    if checkpoint:  # a command that may overwrite may be meant as another run, so it inherits no flag that was given
        settings = settings.continuing(checkpoints.flags_of(checkpoint, only_defaults=settings.overwrite_output_dir))
        typed = ()  # a run goes on only with the flags that it began with
    check_none_ignored(settings, typed)
    repo = settings.hub_model_id or folder.resolve().name
    if settings.push_to_hub and accelerator.is_main_process:
        ensure_repo(repo, private=settings.private, licence=settings.license)

    with accelerator.main_process_first():  # the others then read its cache
        setup = set_up(settings)
    data = setup.data
    is_inferred = settings.task is None
    settings = replace(settings, task=data.task.name)
    settings = with_defaults(settings, setup.config, len(data.train.labels), accelerator.num_processes)
    settings.check()  # again, now that the task is known
    check_none_ignored(settings, typed)
    if settings.onnx:
        check_exportable(data.task)
    recipe = resolved_recipe(settings)
    identity = _identity(recipe, setup, accelerator.num_processes) | {GIVEN: given}
    recipe_text = yaml.safe_dump(recipe, sort_keys=False, allow_unicode=True)
    check_run_folder(folder, data.processor, RECIPE_FILE)
    recipe_file = Path(settings.recipe or "")
    if recipe_file.is_file() and recipe_file.read_text("utf-8-sig", "replace") != recipe_text and not checkpoint:
        check_not_replaced(folder, [settings.recipe])
    if accelerator.is_main_process:
        _report(setup, settings, is_inferred=is_inferred)

    def on_start() -> None:
        work.mkdir(parents=True, exist_ok=True)
        accelerator.init_trackers("logs", {name: str(value) for name, value in identity.items()})

    saving = Checkpoints(accelerator, work, identity, settings.save_total_limit, is_model=not settings.lora)
    loop, progress = fit(accelerator, setup, settings, saving, resume=checkpoint, on_start=on_start)
    model, steering = loop.model, loop.steering
    optimisation = describe_optimisation(settings, loop.total_steps, loop.batch_size)
    del loop  # with the optimiser's state, which makes room for the export
    accelerator.free_memory()

    size = settings.eval_batch_size
    results = _finish_and_score(model, steering, setup, settings)
    if setup.all_data:  # the retrained model has seen the validation data
        results |= {f"validation_{name}": value for name, value in progress.best_metrics().items()}
        results["conformal"] = None
    results["run"] = describe_run(settings, setup.splits, progress, accelerator) | optimisation
    accelerator.log({name: value for name, value in results.items() if isinstance(value, float)}, step=progress.step)
    accelerator.end_training()
    if not accelerator.is_main_process:
        return None
    history = {"losses": progress.steering["history"]}
    history |= {name: getattr(progress, name) for name in ("validation", "rates", "best")}
    results |= {"license": settings.license} if settings.license else {}
    texts = {RECIPE_FILE: recipe_text, HISTORY_FILE: json.dumps(history)}
    with needing_room(folder, RESUME_WITH_ROOM):
        write_run(folder, model, data, results, texts, history, size, patched=settings.patched)
    checkpoints.promote(work, folder, RETRAIN)
    if settings.onnx:
        add_onnx(folder, judging_batches(data.validation), data.test)
    if settings.push_to_hub:
        repository = push(folder, repo, private=settings.private, patched=settings.patched)
        results["url"] = repository.url
        print(f"Pushed to {repository}")
    return results


def _finish_and_score(model: nn.Module, steering: Steering, setup: Setup, settings: TrainSettings) -> dict[str, Any]:
    data = setup.data
    vectors = None
    if data.task.has_classes and not settings.no_scale_vectors:
        vectors = fit_once(model, data, settings)
    steering.finish()
    trained_on = with_validation_in_train(setup.splits) if setup.all_data else setup.splits
    results = final_scores(model, data, trained_on.test_in_train(), settings)
    return results | {"scale_vectors": vectors} | describe_methods(steering.results)


def _check_output_dir(folder: Path, *, overwrite: bool, resume: bool) -> None:
    has_results = (folder / RESULTS_FILE).exists()
    is_unfinished = checkpoints.attempts_in(folder) or (checkpoints.checkpoints_in(folder) and not has_results)
    if is_unfinished and not (overwrite or resume):
        raise DropAutError(
            f"{folder} holds an unfinished run. Go on with --resume_from_checkpoint latest, "
            "or start again with --overwrite_output_dir."
        )
    check_replaceable(folder, overwrite=overwrite or bool(is_unfinished))


def _report(setup: Setup, settings: TrainSettings, *, is_inferred: bool) -> None:
    data = setup.data
    print(data.task.describe(setup.splits, data.train, data.processor, is_inferred=is_inferred))
    examples = {"train": data.train, "validation": data.validation, "test": data.test}
    for line in describe_reading(setup.splits, examples, getattr(data.processor, "model_max_length", None)):
        print(line, flush=True)
    length = f"{settings.max_steps:,} steps" if settings.max_steps else f"{settings.num_train_epochs:g} epochs"
    print(f"Training for {length}, at a learning rate of {settings.learning_rate:g}", flush=True)


def _identity(recipe: dict[str, Any], setup: Setup, processes: int) -> dict[str, Any]:
    """What must be the same for a checkpoint to be resumed.

    The checksum is of the rows as the model gets them, by their labels and lengths.
    """
    data = setup.data
    digest = hashlib.sha256(json.dumps(data.classes).encode())
    for part in (data.train, data.validation):
        labels = np.concatenate([[], *part.labels]) if part.labels.dtype == object else part.labels
        digest.update(labels.tobytes() + (b"" if part.lengths is None else part.lengths.tobytes()))
    flags = {f"--{name}": value for name, value in recipe.items() if name not in _FREE_ON_RESUME}
    if base := setup.source.model_name_or_path:  # a folder may move, so it is known by its weights
        flags |= {"base model weights": weights_checksum(Path(base))[:12]} if is_local(base) else {"base model": base}
    return flags | {
        "the number of processes": processes,
        DATA_CONTENT: setup.splits.digest(),
        "a data checksum": digest.hexdigest()[:12],
    }
