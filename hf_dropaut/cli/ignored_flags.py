"""The flags that would have no effect. They are refused, since whoever gave them expects one."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import Any

from hf_dropaut.errors import DropAutError

from .data.formats import CONLL, LINES, SHEET, TABLE
from .tasks import Task, regression, task_named, token_classification


@dataclass(frozen=True)
class Job:
    """What a command is about to do. What is not known yet is None, and rules out no flag."""

    flags: Any
    task: Task | None = None
    is_image: bool | None = None
    input_count: int | None = None
    layouts: Collection[str | None] | None = None  # of the data files
    skips_tokens: bool | None = None
    is_comparison: bool = False

    def lacks(self, ability: str) -> bool:
        return self.task is not None and not getattr(self.task, ability)

    def reads_none_of(self, *layouts: str) -> bool:
        return self.layouts is not None and set(layouts).isdisjoint(self.layouts)


_FOR_ONE_RUN = "seed onnx push_to_hub report_to save_steps resume_from_checkpoint"
# The flags, when they have no effect, and why.
_RULES: list[tuple[str, Callable[[Job], object], str]] = [
    (
        "text_column text_pair_column image_column file_encoding header sheet txt_format",
        lambda job: job.layouts == (),
        "no data file is given, or it does not exist",
    ),
    ("sheet", lambda job: job.reads_none_of(SHEET), "no file is a workbook"),
    ("txt_format", lambda job: job.reads_none_of(job.flags.txt_format), "no file can be read that way"),
    ("header", lambda job: job.reads_none_of(TABLE, SHEET, LINES, CONLL), "the data name their own columns"),
    ("dataset_config_name", lambda job: not job.flags.dataset_name, "there is no --dataset_name"),
    ("text_column text_pair_column text_pair max_length clean_text", lambda job: job.is_image, "the inputs are images"),
    ("image_column no_image_normalization augmentation", lambda job: job.is_image is False, "the inputs are texts"),
    ("no_image_normalization", lambda job: job.flags.model_name_or_path, "a pretrained model keeps its own processor"),
    ("text_pair_column text_pair", lambda job: job.input_count == 1 or job.lacks("takes_pairs"), "one text is read"),
    ("tag_names", lambda job: job.task not in (None, token_classification.TASK), "the task has no tags"),
    ("lora_r lora_alpha no_average", lambda job: not job.flags.lora, "it needs --lora"),
    ("hub_model_id hub_private_repo public", lambda job: not job.flags.push_to_hub, "it needs --push_to_hub"),
    ("lr_decay", lambda job: job.flags.lr_scheduler_type != "exponential", "it needs --lr_scheduler_type exponential"),
    (
        "warmup_ratio warmup_steps",
        lambda job: job.flags.lr_scheduler_type == "constant",
        "the constant schedule has no warmup, unlike constant_with_warmup",
    ),
    ("reduction_ratio", lambda job: job.flags.dropaut().variant != "bottleneck", "it needs --variant bottleneck"),
    ("strength", lambda job: not job.flags.dropaut().is_steered, "the fixed variant and paper mode are not steered"),
    ("drop_rate", lambda job: job.flags.dropaut_mode == "paper", "in paper mode the AD network alone sets the rate"),
    (
        "rate_if_zero",
        lambda job: not job.flags.dropaut().uses_rate_if_zero,
        "it is for a steered variant with an AD network, without --drop_rate",
    ),
    ("scale_method keep_scale_vectors", lambda job: job.flags.no_scale_vectors, "--no_scale_vectors is given"),
    (
        "scale_method keep_scale_vectors mc_samples",
        lambda job: job.lacks("has_classes"),
        "it is for single-label classifiers",
    ),
    ("label_smoothing_factor mean", lambda job: job.task is regression.TASK, "a regression has no classes"),
    ("mean", lambda job: job.flags.samples is None, "there are no --samples"),
    ("max_new_tokens", lambda job: job.lacks("writes_text"), "the model writes no text"),
    ("coverage", lambda job: job.lacks("has_coverage"), "it is for single-label classifiers and regressions"),
    ("all_tokens", lambda job: job.skips_tokens is False, "the model skips no tokens"),
    (_FOR_ONE_RUN, lambda job: job.is_comparison, "compare takes --seeds, saves no models and resumes by itself"),
]
# Values that ask for nothing, which any run fulfils. A strength or a rate of 0 is a request like any other.
_NOTHING = {"mc_samples": 0, "warmup_ratio": 0, "warmup_steps": 0, "augmentation": ["none"]}


def find_ignored(job: Job, given: Iterable[str]) -> dict[str, str]:
    """Those of the `given` flags that would have no effect, each with the reason."""
    asked = {name for name in given if name not in _NOTHING or getattr(job.flags, name) != _NOTHING[name]}
    reasons: dict[str, str] = {}
    for names, has_no_effect, reason in _RULES:
        for name in names.split():
            if name in asked and has_no_effect(job):
                reasons.setdefault(name, reason)
    return reasons


def refuse_ignored(job: Job, given: Iterable[str]) -> None:
    for name, reason in find_ignored(job, given).items():
        raise DropAutError(f"--{name} would have no effect: {reason}. Leave it out, also of any recipe.")


def changed_flags(settings: Any) -> list[str]:
    """The names of the settings that differ from their defaults."""
    defaults = type(settings)()
    return [name for name, value in vars(settings).items() if value != getattr(defaults, name)]


def ignored_settings(settings: Any) -> dict[str, str]:
    """The settings of a run that have no effect. Those that depend on the task are found once they name one."""
    return find_ignored(_training(settings), changed_flags(settings))


def check_none_ignored(settings: Any, typed: Collection[str]) -> None:
    """`typed` names the flags of the command line. A recipe may hold others, since flags can change what it trains."""
    refuse_ignored(_training(settings), set(typed).intersection(changed_flags(settings)))


def check_comparison(settings: Any, typed: Collection[str]) -> None:
    """The other rules depend on the settings, which each method of a comparison changes."""
    refuse_ignored(Job(settings, is_comparison=True), set(typed).intersection(_FOR_ONE_RUN.split()))


def _training(settings: Any) -> Job:
    return Job(settings, task_named(settings.task) if settings.task else None)
