"""`train`: one run, from settings to a finished folder."""

import hashlib
import json
import os
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
import yaml
from accelerate import Accelerator, DistributedType
from accelerate.tracking import get_available_trackers
from accelerate.utils import set_seed

from ..data.sources import DIGITS
from ..data.splits import Splits, load_splits
from ..errors import DropAutError
from ..reporting.folders import HISTORY_FILE, RESULTS_FILE, check_replaceable
from ..reporting.hub import ensure_repo
from .arguments import PATHS, RECIPE_FILE, is_local, public_command, resolved_recipe
from .build import Data, build_config, build_model, build_processor, check_modality, prepare_data
from .checkpoints import Checkpoints, Progress, checkpoints_in, find_checkpoint, read_progress, remove
from .finish import final_scores, fit_once, write_run
from .loop import TrainingLoop
from .retraining import RETRAIN, retrain, with_validation_in_train
from .settings import TrainSettings, split_commas
from .sharing import push

# These can change on resuming without changing the trained weights.
_FREE_ON_RESUME = (
    *PATHS,
    "per_device_eval_batch_size",
    "gradient_checkpointing",
    "no_scale_vectors",
    "scale_method",
    "mc_samples",
    "hub_dataset_id",
)


def train(settings: TrainSettings) -> dict[str, Any] | None:
    """Train, score and save. The main process returns the contents of results.json, and the others None."""
    settings.check()
    if settings.output_dir is None:
        raise DropAutError("Say where the model should go with --output_dir.")
    folder = Path(settings.output_dir)
    checkpoint = find_checkpoint(settings.resume_from_checkpoint, folder)
    _check_output_dir(folder, settings)
    accelerator = start_accelerator(settings, folder)
    repo = settings.hub_model_id or folder.resolve().name
    if settings.push_to_hub and accelerator.is_main_process:
        ensure_repo(repo, private=settings.hub_private_repo)

    config = build_config(settings)
    with accelerator.main_process_first():  # the others then read its cache
        splits = load_splits(settings, settings.seed)
        check_modality(config, splits)
        data = prepare_data(settings, splits, build_processor(settings, config, splits))
        everything = settings.retrain_on_all and with_validation_in_train(splits)
        all_data = everything and prepare_data(settings, everything, data.processor)
    identity = _identity(settings, data, accelerator)
    progress = checkpoint and read_progress(checkpoint, identity)
    set_seed(settings.seed)
    model = build_model(settings, config, data)

    checkpoints = Checkpoints(accelerator, folder, identity, settings.save_total_limit, (model.config, data.processor))
    loop = TrainingLoop(accelerator, model, data, settings, checkpoints)
    set_seed(settings.seed + 1, device_specific=True)  # each process draws its own masks
    if checkpoint and progress:
        loop.resume(checkpoint, progress)
    if accelerator.is_main_process:
        _mark_unfinished(folder, keep_checkpoints=checkpoint is not None)
    accelerator.init_trackers("logs", {name: str(value) for name, value in identity.items()})
    progress = loop.run()
    if all_data:
        model = retrain(
            accelerator, config, all_data, settings, progress, replace(checkpoints, folder=folder / RETRAIN)
        )

    size, method = settings.eval_batch_size, settings.scale_method
    scale_vectors = None if settings.no_scale_vectors else fit_once(model, data, size, settings.seed, method=method)
    results = final_scores(model, data, size, settings.mc_samples, settings.seed)
    if all_data:  # the retrained model has seen the validation data
        results |= {f"validation_{name}": value for name, value in progress.best_metrics().items()}
    results |= {"scale_vectors": scale_vectors, "run": _describe(settings, splits, progress, accelerator)}
    accelerator.log({name: value for name, value in results.items() if isinstance(value, float)}, step=progress.step)
    accelerator.end_training()
    if not accelerator.is_main_process:
        return None
    history = {name: asdict(progress)[name] for name in ("losses", "validation", "rates", "best")}
    recipe = yaml.safe_dump(resolved_recipe(settings), sort_keys=False, allow_unicode=True)
    write_run(folder, model, data, results, {RECIPE_FILE: recipe, HISTORY_FILE: json.dumps(history)}, history, size)
    if settings.push_to_hub:
        results["url"] = push(folder, repo, private=settings.hub_private_repo)
    return results


def start_accelerator(settings: TrainSettings, folder: Path) -> Accelerator:
    trackers = [name for name in split_commas(settings.report_to) or () if name != "none"]
    installed = list(map(str, get_available_trackers()))
    for name in set(trackers) - {*installed, "all"}:
        raise DropAutError(
            f"--report_to {name} is unknown or not installed. Installed: {', '.join(installed) or 'none'}."
        )
    # Unless it is told that the CPU is meant, Accelerate leaves processes from torchrun unsynchronised.
    on_cpu = not torch.accelerator.is_available()
    if on_cpu and settings.mixed_precision == "fp16":
        raise DropAutError("--mixed_precision fp16 needs a GPU. On a CPU, use bf16 or no.")
    accelerator = Accelerator(
        cpu=on_cpu,
        mixed_precision=settings.mixed_precision,
        log_with=trackers or None,
        project_dir=str(folder),
        step_scheduler_with_optimizer=False,
    )
    if accelerator.distributed_type in (DistributedType.FSDP, DistributedType.DEEPSPEED, DistributedType.MEGATRON_LM):
        raise DropAutError("This script supports DDP only. For sharded training, use Trainer with DropAutCallback.")
    if accelerator.num_processes != int(os.environ.get("WORLD_SIZE", accelerator.num_processes)):
        raise DropAutError("The launched processes are not connected. Start them with `accelerate launch --multi_gpu`.")
    return accelerator


def _check_output_dir(folder: Path, settings: TrainSettings) -> None:
    if settings.overwrite_output_dir or (
        settings.resume_from_checkpoint and not (folder / RESULTS_FILE).exists() and checkpoints_in(folder)
    ):
        check_replaceable(folder, overwrite=True)
        return
    check_replaceable(folder, overwrite=False)
    if checkpoints_in(folder):
        raise DropAutError(
            f"{folder} holds an unfinished run. Go on with --resume_from_checkpoint latest, "
            "or start again with --overwrite_output_dir."
        )


def _mark_unfinished(folder: Path, *, keep_checkpoints: bool) -> None:
    """An earlier model stays until the new one replaces it. Without its results, the run counts as resumable."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / RESULTS_FILE).unlink(missing_ok=True)
    for checkpoint in () if keep_checkpoints else [*checkpoints_in(folder / RETRAIN), *checkpoints_in(folder)]:
        remove(checkpoint)


def _identity(settings: TrainSettings, data: Data, accelerator: Accelerator) -> dict[str, Any]:
    """What must be the same for a checkpoint to be resumed."""
    digest = hashlib.sha256(json.dumps(data.classes).encode())
    for part in (data.train, data.validation):
        digest.update(part.labels.tobytes() + (b"" if part.lengths is None else part.lengths.tobytes()))
    flags = {f"--{name}": value for name, value in resolved_recipe(settings).items() if name not in _FREE_ON_RESUME}
    return flags | {"the number of processes": accelerator.num_processes, "a data checksum": digest.hexdigest()[:12]}


def _describe(settings: TrainSettings, splits: Splits, progress: Progress, accelerator: Accelerator) -> dict[str, Any]:
    """The facts for the card. No local path goes in, since results.json is uploaded with the model."""
    assert progress.best is not None
    return {
        **describe_data(settings, splits),
        "command": public_command(settings),
        "base_model": None if is_local(settings.model_name_or_path) else settings.model_name_or_path,
        "pretrained": settings.model_name_or_path is not None,
        "best_epoch": progress.best["epoch"],
        "epochs": progress.validation[-1]["epoch"],
        "retrained": settings.retrain_on_all,
        "steps": progress.step,
        "train_seconds": round(progress.seconds, 1),
        "processes": accelerator.num_processes,
        "device": accelerator.device.type,
    }


def describe_data(settings: TrainSettings, splits: Splits) -> dict[str, Any]:
    source = str(settings.dataset_name or settings.train_file)
    hub_id = settings.hub_dataset_id or (None if is_local(source) or source == DIGITS else source)
    return {
        "dataset": hub_id or Path(source).resolve().name,
        "dataset_id": hub_id,
        "pairs": len(splits.train.columns.inputs) == 2,
        "examples": {name: len(getattr(splits, name)) for name in ("train", "validation", "test")},
        "seed": settings.seed,
    }
