"""Training one model from a set-up, for `train` and for `compare`."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator, DistributedType
from accelerate.tracking import get_available_trackers
from accelerate.utils import DistributedDataParallelKwargs, set_seed

from hf_dropaut.errors import DropAutError

from .checkpoints import Checkpoints, Progress, find_checkpoint, read_progress
from .loop import TrainingLoop
from .settings import TrainSettings
from .setup import Data, Setup, build_model

RETRAIN = "retrain"  # the folder of the second model's checkpoints


def fit(
    accelerator: Accelerator,
    setup: Setup,
    settings: TrainSettings,
    checkpoints: Checkpoints | None = None,
    *,
    resume: Path | None = None,
    on_start: Callable[[], None] = lambda: None,
    on_last_epoch: Callable[[Any], None] | None = None,
    loop_class: type[TrainingLoop] = TrainingLoop,
    stock: bool = False,
) -> tuple[TrainingLoop, Progress]:
    """The loop that trained the final model, and the progress of the one that validated.

    They differ under the DropAut paper's protocol: choose the epoch on validation data, then train afresh on all.
    With `stock`, the model is neither patched nor steered.
    The caller may fit scale vectors, and then finishes the loop's `steering`.
    """

    def start(
        data: Data, checkpoints: Checkpoints | None, resume: Path | None, replay: Progress | None
    ) -> TrainingLoop:
        progress = resume and checkpoints and read_progress(resume, checkpoints.identity)
        accelerator.free_memory()  # or checkpoints would hold an earlier model as well
        set_seed(settings.seed)
        model = build_model(setup, None if stock else settings.dropaut())
        loop = loop_class(accelerator, model, data, settings, checkpoints, replay)
        set_seed(settings.seed + 1, device_specific=True)  # each process draws its own masks
        loop.begin(resume, progress or None)
        if not stock:
            loop.steering.announce()
        return loop

    loop = start(setup.data, checkpoints, resume, None)
    on_start()
    progress = loop.run(None if setup.all_data else on_last_epoch)
    if setup.all_data:
        checkpoints = checkpoints and replace(checkpoints, folder=checkpoints.folder / RETRAIN)
        latest = find_checkpoint("latest", checkpoints.folder) if checkpoints else None
        loop = start(setup.all_data, checkpoints, latest, progress)
        progress.seconds += loop.run().seconds
    if settings.lora:
        loop.model = loop.steered_run.model = loop.model.merge_and_unload()
    setup.data.task.finish(loop.model)
    return loop, progress


def start_accelerator(folder: Path, mixed_precision: str | None, report_to: Sequence[str] = ()) -> Accelerator:
    trackers = [name for name in report_to if name != "none"]
    installed = list(map(str, get_available_trackers()))
    for name in set(trackers) - {*installed, "all"}:
        raise DropAutError(
            f"--report_to {name} is unknown or not installed. Installed: {', '.join(installed) or 'none'}."
        )
    # Unless it is told that the CPU is meant, Accelerate leaves processes from torchrun unsynchronised.
    on_cpu = not torch.accelerator.is_available()
    if on_cpu and mixed_precision == "fp16":
        raise DropAutError("--mixed_precision fp16 needs a GPU. On a CPU, use bf16 or no.")
    accelerator = Accelerator(
        cpu=on_cpu,
        mixed_precision=mixed_precision,
        log_with=trackers or None,
        project_dir=str(folder),
        step_scheduler_with_optimizer=False,
        kwargs_handlers=[DistributedDataParallelKwargs(find_unused_parameters=True)],  # such as DINOv2's mask token
    )
    if accelerator.distributed_type in (DistributedType.FSDP, DistributedType.DEEPSPEED, DistributedType.MEGATRON_LM):
        raise DropAutError("This script supports DDP only. For sharded training, use hd.steer on a Trainer.")
    if accelerator.num_processes != int(os.environ.get("WORLD_SIZE", accelerator.num_processes)):
        raise DropAutError("The launched processes are not connected. Start them with `accelerate launch --multi_gpu`.")
    return accelerator
