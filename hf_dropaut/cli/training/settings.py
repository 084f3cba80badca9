"""The flags of `hf-dropaut train`, in groups by what uses them. A recipe is a YAML file of the same names."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from math import inf
from typing import Any, TypeVar

from hf_dropaut.errors import DropAutError, check_choice
from hf_dropaut.layers.config import DEFAULT_VARIANT, RATE_IF_ZERO, VARIANTS, DropAutConfig
from hf_dropaut.layers.kinds import KINDS

from ..data.settings import DataSettings, check_range, flag
from ..reporting.card import check_licence
from ..sharing.hub import check_dataset_id
from ..tasks import all_tasks, task_named

SCHEDULES = ("linear", "cosine", "constant", "constant_with_warmup", "exponential")
_SWITCH_WORDS = {"yes": True, "true": True, "no": False, "false": False}
Group = TypeVar("Group")


@dataclass
class ModelSettings:
    model_name_or_path: str | None = flag(None, "A pretrained model: a Hub id or a folder.")
    model_type: str | None = flag(None, "Train this architecture from scratch instead, such as bert or vit.")
    config_overrides: str | None = flag(None, 'Changes to the model\'s config, as JSON: {"hidden_size": 128}.')
    gradient_checkpointing: bool = flag(False, "Recompute activations in backward, to save memory.")
    lora: bool = flag(False, "Train LoRA adapters and the head, and merge them into the model at the end.")
    lora_r: int = flag(8, "The adapters' rank.")
    lora_alpha: float = flag(16.0, "Their output is scaled by this over the rank.")

    def overrides(self) -> dict[str, Any]:
        try:
            return dict(json.loads(self.config_overrides or "{}"))
        except (TypeError, ValueError):
            raise DropAutError("--config_overrides takes a JSON object, such as '{\"hidden_size\": 128}'.") from None


@dataclass
class DropoutSettings:
    variant: str = flag(DEFAULT_VARIANT, f"One of {', '.join(VARIANTS)}.")
    kinds: list[str] | None = flag(
        None,
        f"Any of {', '.join(KINDS)}, or with a highest rate, as in token=0.3. Default: the architecture's.",
    )
    drop_rate: float | None = flag(None, "The starting rate of element dropout, or the rate of --variant fixed.")
    rate_if_zero: float | None = flag(
        None, f"Where an AD network starts if its site's own rate is 0. Default: {RATE_IF_ZERO} with --variant."
    )
    constraint: list[str] | None = flag(None, "The lowest and the highest rate, as in --constraint 0 0.2.")
    reduction_ratio: int = flag(16, "How many times narrower than its site the bottleneck is.")
    dropaut_mode: str = flag("steered", "steered or paper.")
    scaling: str | None = flag(None, "train or test. Default: test in paper mode, train otherwise.")
    sites: list[str] | None = flag(None, "Site names or globs, such as head 'blocks.*.mlp'. Default: all.")
    skip_tokens: str = flag(
        "no",
        "Learn to skip tokens, in training and at inference. A value is the share of the work to skip.",
        nargs="?",
        const="yes",
        metavar="SHARE",
    )

    def dropaut(self) -> DropAutConfig:
        bounds: Any = self.constraint and tuple(re.findall(r"[^\s,()\[\]]+", " ".join(self.constraint)))
        return DropAutConfig(
            self.variant,
            kinds=self._kinds(),
            rate=self.drop_rate,
            rate_if_zero=self.rate_if_zero,
            constraint=bounds,
            reduction_ratio=self.reduction_ratio,
            scaling=self.scaling or ("test" if self.dropaut_mode == "paper" else "train"),
            mode=self.dropaut_mode,
            sites=split_commas(self.sites),
            skip_tokens=self._skip_tokens(),
        )

    def _skip_tokens(self) -> bool | float:
        word = str(self.skip_tokens).lower()
        try:
            return _SWITCH_WORDS[word] if word in _SWITCH_WORDS else float(word)
        except ValueError:
            raise DropAutError("--skip_tokens takes no value, or the share of the work to skip, such as 0.5.") from None

    def _kinds(self) -> dict[str, float | None] | None:
        pairs = [re.split("[=:]", word, maxsplit=1) for word in split_commas(self.kinds) or ()]
        try:
            return {name: float(rate[0]) if rate else None for name, *rate in pairs} or None
        except ValueError:
            raise DropAutError("--kinds takes names, or names with rates, as in --kinds element token=0.3.") from None


@dataclass
class OptimizerSettings:
    optim: str = flag("adamw", "adamw, or sgd with momentum 0.9.")
    learning_rate: float | None = flag(None, "The peak learning rate. Default: by the model's width.")
    weight_decay: float = flag(0.01, "Applied to weight matrices only.")
    lr_scheduler_type: str = flag("linear", f"One of {', '.join(SCHEDULES)}.")
    lr_decay: float = flag(0.98, "The exponential schedule's factor for each epoch.")
    warmup_ratio: float = flag(0.1, "The share of the steps spent on warmup.")
    warmup_steps: int | None = flag(None, "In place of --warmup_ratio.")


@dataclass
class LoopSettings:
    num_train_epochs: float | None = flag(None, "Passes over the training data. Default: 3, or more of few rows.")
    max_steps: int | None = flag(None, "Optimiser steps, in place of --num_train_epochs.")
    per_device_train_batch_size: int = flag(32, "Examples in one forward pass of one process.")
    per_device_eval_batch_size: int | None = flag(None, "Default: the training batch size.")
    gradient_accumulation_steps: int = flag(1, "Forward passes in one optimiser step.")
    label_smoothing_factor: float = flag(0.0, "Label smoothing.")
    max_grad_norm: float = flag(1.0, "Clip gradients to this norm; 0 for no clipping.")
    seed: int = flag(42, "Decides the splits, the initial weights, the batches and the masks.")
    strength: float | None = flag(None, "Hold the strength at this value, from 0 to 1, in place of steering it.")
    no_head_start: bool = flag(False, "Do not start a pretrained model's new head from a linear probe.")
    no_average: bool = flag(False, "With --lora, do not let a language model's adapter end as its mean over the run.")
    no_calibration: bool = flag(False, "Do not fold a temperature into a classifier or a tagger after training.")
    retrain_on_all: bool = flag(False, "Then train afresh, for the chosen number of epochs, on train and validation.")
    torch_compile: bool = flag(False, "Compile the model for training, which fuses the AD networks' operations.")
    dataloader_num_workers: int = flag(0, "Processes that prepare batches.")
    metric_for_best_model: str = flag(
        "accuracy", "The metric that picks the epoch, or loss. A task without accuracy uses its first."
    )
    early_stopping_patience: int | None = flag(None, "Stop when this many epochs in a row bring no improvement.")
    save_steps: int | None = flag(None, "Also save a checkpoint every this many steps, not only after each epoch.")

    @property
    def best_metric(self) -> str:
        return self.metric_for_best_model.removeprefix("eval_").removeprefix("macro_")

    @property
    def calibrates(self) -> bool:
        """A retrained model has seen the validation data, on which it would look surer than it is."""
        return not (self.no_calibration or self.retrain_on_all)

    @property
    def eval_batch_size(self) -> int:
        return self.per_device_eval_batch_size or self.per_device_train_batch_size


@dataclass
class TrainSettings(LoopSettings, OptimizerSettings, DropoutSettings, ModelSettings, DataSettings):
    """Train a model with automatic dropout."""

    recipe: str | None = flag(None, "A shipped recipe's name, or a YAML file of these settings. Flags override it.")
    task: str | None = flag(
        None, "classification, multi-label, regression, token-classification or causal-lm. Default: what the data show."
    )
    mixed_precision: str | None = flag(None, "no, bf16 or fp16. Default: Accelerate's configuration.")
    no_scale_vectors: bool = flag(False, "Do not fit a scale vector after training.")
    keep_scale_vectors: bool = flag(False, "Keep the fitted scale vector even if it brings no clear gain.")
    scale_method: str = flag("projected", "How the scale vector is fitted: projected or paper.")
    mc_samples: int = flag(8, "Samples for the Monte Carlo row of results.json; 0 to leave it out.")

    output_dir: str | None = flag(None, "Where the model, its card and the results go. Default: runs/RECIPE.")
    overwrite_output_dir: bool = flag(False, "Replace an earlier run in --output_dir.")
    patched: bool = flag(False, "Save the model with its dropout layers, so that it needs hf_dropaut to load.")
    onnx: bool = flag(False, "Also write onnx/model.onnx, and an int8 file if it keeps the validation rows' answers.")
    save_total_limit: int = flag(2, "How many checkpoints to keep.")
    resume_from_checkpoint: str | None = flag(
        None, "A checkpoint or a run's folder. Alone, or 'latest': --output_dir.", nargs="?", const="latest"
    )
    report_to: list[str] | None = flag(None, "Accelerate's trackers, such as tensorboard or wandb.")

    push_to_hub: bool = flag(False, "Upload the finished model.")
    hub_model_id: str | None = flag(None, "The repository. Default: the name of --output_dir.")
    public: bool = flag(False, "Create the repository as public. By default a new one is private.")
    hub_private_repo: bool = flag(False, "Refuse a repository that is public.")
    license: str | None = flag(None, "For the model card, such as apache-2.0.")
    hub_dataset_id: str | None = flag(None, "The Hub id that the card names, when the data are a local copy.")

    @property
    def private(self) -> bool | None:
        """What the user asked the repository to be, if anything."""
        return self.hub_private_repo if self.hub_private_repo or self.public else None

    def only(self, group: type[Group]) -> Group:
        """One group of these settings, for a function that needs no others."""
        return group(**{item.name: getattr(self, item.name) for item in fields(group)})  # type: ignore[arg-type]

    def continuing(self, earlier: Mapping[str, Any]) -> "TrainSettings":
        """These settings for going on with an earlier run, whose defaults may have been others."""
        unset = {
            "variant": self.variant is DEFAULT_VARIANT,
            "kinds": self.kinds is None,
            "rate_if_zero": self.rate_if_zero is None,
            "split_copies": not self.split_copies,
            "learning_rate": self.learning_rate is None,
            "num_train_epochs": self.num_train_epochs is None,
        }
        return replace(self, **{name: earlier[name] for name in unset if unset[name] and name in earlier})

    def check(self) -> None:
        """Everything that can be refused without reading data or a model."""
        super().check()
        if bool(self.model_name_or_path) == bool(self.model_type):
            raise DropAutError("Choose a model with one of --model_name_or_path and --model_type, or pick a --recipe.")
        self.dropaut()
        self.overrides()
        if self.retrain_on_all and not self.no_scale_vectors:
            raise DropAutError("--retrain_on_all leaves no data to choose a scale vector on. Add --no_scale_vectors.")
        check_choice("--optim", self.optim, ("adamw", "sgd"))
        check_choice("--scale_method", self.scale_method, ("projected", "paper"))
        check_choice("--lr_scheduler_type", self.lr_scheduler_type, SCHEDULES)
        known = {name: None for task in all_tasks().values() for name in task.metrics}
        check_choice("--metric_for_best_model", self.best_metric, [*known, "loss"])
        check_licence(self.license)
        check_dataset_id(self.hub_dataset_id)
        if self.public and self.hub_private_repo:
            raise DropAutError("--public and --hub_private_repo exclude each other. Give one.")
        if self.task is not None and self.best_metric not in (*task_named(self.task).metrics, "accuracy", "loss"):
            raise DropAutError(
                f"--task {self.task} has no metric {self.best_metric}. Use {task_named(self.task).headline}."
            )
        if self.lora and not self.model_name_or_path:
            raise DropAutError("--lora adapts a pretrained model. Give --model_name_or_path.")
        check_range(self, 1, inf, "lora_r")
        check_range(self, 1e-12, inf, "lora_alpha")
        check_choice("--mixed_precision", self.mixed_precision or "no", ("no", "bf16", "fp16"))
        check_range(self, 1, inf, "per_device_train_batch_size", "per_device_eval_batch_size", "max_steps")
        check_range(self, 1, inf, "gradient_accumulation_steps", "save_steps", "save_total_limit")
        check_range(self, 0, inf, "weight_decay", "warmup_steps", "max_grad_norm", "mc_samples")
        check_range(self, 0, inf, "dataloader_num_workers")
        check_range(self, 1, inf, "early_stopping_patience")
        check_range(self, 1e-12, 1, "lr_decay")
        check_range(self, 1e-12, inf, "learning_rate", "num_train_epochs")
        check_range(self, 0, 1, "warmup_ratio", "label_smoothing_factor")
        check_range(self, 0, 2**31, "seed")
        if not 0 <= (self.strength or 0) <= 1:
            raise DropAutError(f"--strength {self.strength}: use a number from 0 to 1.")


def split_commas(values: list[str] | None) -> list[str] | None:
    return values and [part.strip() for value in values for part in value.split(",") if part.strip()]
