"""The facts about a run that results.json and the card give. No local path goes in, since both are uploaded."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from accelerate import Accelerator

from hf_dropaut.methods import METHODS, Result

from ..data.report import rows_of
from ..data.sources import DIGITS
from ..data.splits import Splits
from ..tasks import Task, task_named
from .arguments import is_local, public_command
from .checkpoints import Progress
from .settings import TrainSettings

STILL_FALLING = 0.02  # the share by which the validation loss must have fallen in the last epoch


def describe_run(
    settings: TrainSettings, splits: Splits, progress: Progress, accelerator: Accelerator
) -> dict[str, Any]:
    assert progress.best is not None
    task = task_named(str(settings.task))
    return {
        **describe_data(settings, splits),
        "task": settings.task,
        "lora": settings.lora,
        "command": public_command(settings),
        "base_model": None if is_local(settings.model_name_or_path) else settings.model_name_or_path,
        "pretrained": settings.model_name_or_path is not None,
        "best_epoch": progress.best["epoch"],
        "epochs": progress.validation[-1]["epoch"],
        "still_improving": is_still_improving(task, progress.validation, progress.best),
        "retrained": settings.retrain_on_all,
        "steps": progress.step,
        "train_seconds": round(progress.seconds, 1),
        "processes": accelerator.num_processes,
        "device": accelerator.device.type,
    }


def describe_optimisation(settings: TrainSettings, total_steps: int, batch_size: int) -> dict[str, Any]:
    warmup = round(settings.warmup_ratio * total_steps) if settings.warmup_steps is None else settings.warmup_steps
    return {
        "optimizer": settings.optim,
        "learning_rate": settings.learning_rate,
        "schedule": settings.lr_scheduler_type,
        "warmup_steps": 0 if settings.lr_scheduler_type == "constant" else warmup,
        "batch_size": batch_size,
    }


def describe_methods(results: Mapping[str, Result]) -> dict[str, Any]:
    """Each method's figures under its name, or None. "methods" has the same in words, for the card and the terminal."""
    figures = {name: asdict(result) for name, result in results.items()}  # type: ignore[call-overload]
    sentences = {name: str(result) for name, result in results.items()}
    return dict.fromkeys(method.name for method in METHODS) | figures | {"methods": sentences}


def is_still_improving(task: Task, validation: Sequence[Mapping[str, float]], best: Mapping[str, float]) -> bool:
    """Whether the last epoch was the best by the task's headline metric too, and clearly lowered the loss."""
    *earlier, last = validation
    if not earlier or last != best:
        return False
    is_better = task.merit(last)[0] > max(task.merit(entry)[0] for entry in earlier)
    return is_better and last[task.loss_metric] < (1 - STILL_FALLING) * earlier[-1][task.loss_metric]


def describe_data(settings: TrainSettings, splits: Splits) -> dict[str, Any]:
    source = str(settings.dataset_name or settings.train_file)
    hub_id = settings.hub_dataset_id or (None if is_local(source) or source == DIGITS else source)
    name = hub_id or Path(source).resolve().name
    is_carved = splits.test.table is splits.train.table
    has_own_file = settings.test_file and not is_carved
    return {
        "dataset": name,
        "dataset_id": hub_id,
        "images": splits.train.columns.is_image,
        "pairs": len(splits.train.columns.inputs) == 2,
        "examples": {split: len(part) for split, part in splits.parts().items()},
        "rows": {split: rows_of(splits, split) for split in splits.parts()},
        "test_dataset": Path(str(settings.test_file)).resolve().name if has_own_file else name,
        "test_split": "train" if is_carved else splits.test.table.split,
        "columns": list(splits.train.columns.inputs),
        "seed": settings.seed,
    }
