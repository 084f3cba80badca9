"""Training flags that would have no effect on a run."""

from collections.abc import Collection

from hf_dropaut.errors import DropAutError

from ..tasks import task_named
from .settings import TrainSettings


def ignored_settings(settings: TrainSettings) -> dict[str, str]:
    """The settings that ask for something which the run will not do, each with the reason.

    Those that depend on the task are found once `settings` names one.
    """
    dropout = settings.dropaut()
    task = task_named(settings.task) if settings.task else None
    lacks_classes = task is not None and not task.has_classes
    for_classifiers = f"it is for single-label classifiers, and the task is {settings.task}"
    rules = [
        (("lora_r", "lora_alpha"), not settings.lora, "it needs --lora"),
        (("hub_model_id", "hub_private_repo", "public"), not settings.push_to_hub, "it needs --push_to_hub"),
        (("lr_decay",), settings.lr_scheduler_type != "exponential", "it needs --lr_scheduler_type exponential"),
        (
            ("warmup_ratio", "warmup_steps"),
            settings.lr_scheduler_type == "constant",
            "the constant schedule has no warmup, unlike constant_with_warmup",
        ),
        (("reduction_ratio",), dropout.variant != "bottleneck", "it needs --variant bottleneck"),
        (("strength",), not dropout.is_steered, "the fixed variant and paper mode are not steered"),
        (("drop_rate",), dropout.mode == "paper", "in paper mode the AD network alone sets the rate"),
        (("scale_method",), settings.no_scale_vectors, "--no_scale_vectors is given"),
        (("scale_method", "mc_samples"), lacks_classes, for_classifiers),
        (("label_smoothing_factor",), task is not None and task.name == "regression", "a regression has no classes"),
    ]
    defaults = TrainSettings()
    return {
        name: reason
        for names, is_ignored, reason in rules
        for name in names
        if is_ignored and getattr(settings, name) != getattr(defaults, name) and not _asks_for_none(settings, name)
    }


def _asks_for_none(settings: TrainSettings, name: str) -> bool:
    """As in `--mc_samples 0`, which any run fulfils. A strength or a rate of 0 is a request like any other."""
    return name in ("mc_samples", "warmup_ratio", "warmup_steps") and getattr(settings, name) == 0


def check_none_ignored(settings: TrainSettings, typed: Collection[str]) -> None:
    """`typed` names the flags of the command line. A recipe may hold others, since flags can change what it trains."""
    for name, reason in ignored_settings(settings).items():
        if name in typed:
            raise DropAutError(f"--{name} would have no effect: {reason}. Leave it out, or change the other flags.")
