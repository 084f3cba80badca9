"""What differs by task. A module here that defines `TASK` is a choice of `--task`, and needs no other change."""

import importlib
import pkgutil
from functools import cache
from typing import Any

from transformers import AutoConfig

from hf_dropaut.errors import DropAutError, check_choice
from hf_dropaut.saved.files import loading

from ..data.processors import load_processor, takes_images
from ..data.settings import DataSettings
from ..data.sources import load_tables
from .base import Task

_OTHER_NAMES = dict.fromkeys(
    ("single-label", "single-label-classification", "text-classification", "image-classification"), "classification"
)
_OTHER_NAMES |= dict.fromkeys(("multi-label-classification", "multilabel"), "multi-label")
_OTHER_NAMES |= dict.fromkeys(("text-generation", "language-modeling", "lm"), "causal-lm")


@cache
def all_tasks() -> dict[str, Task]:
    modules = (importlib.import_module(f"{__name__}.{found.name}") for found in pkgutil.iter_modules(__path__))
    return {module.TASK.name: module.TASK for module in modules if hasattr(module, "TASK")}


def task_named(name: str) -> Task:
    name = name.lower().replace("_", "-")
    name = _OTHER_NAMES.get(name, name)
    check_choice("--task", name, all_tasks())
    return all_tasks()[name]


def infer_task(settings: DataSettings) -> Task:
    """The one task that the training data suit, or else classification, whose errors name the others."""
    table = load_tables(settings)["train"]

    def suits(task: Task) -> bool:
        try:
            return task.suits(table, settings)
        except DropAutError:
            return False

    suitable = list(filter(suits, all_tasks().values()))
    task = suitable[0] if len(suitable) == 1 else task_named("classification")
    task.check_inferred(table, settings)
    return task


def load_trained(name: str) -> tuple[Task, Any, Any]:
    """A saved model's task, the model in eval mode, and its processor."""
    with loading(name):
        config = AutoConfig.from_pretrained(name)
        task = next((task for task in all_tasks().values() if task.recognises(config)), task_named("classification"))
        model, info = task.head(config, takes_images(config)).auto_class.from_pretrained(name, output_loading_info=True)
    if info["missing_keys"]:
        raise DropAutError(
            f"{name} has no trained {task.noun}: {min(info['missing_keys'])} is missing. Train it first."
        )
    return task, model, load_processor(name, config)
