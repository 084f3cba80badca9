"""What differs by task. A module here that defines `TASK` is a choice of `--task`, and needs no other change."""

import importlib
import pkgutil
from functools import cache
from typing import Any

from transformers import AutoConfig

from ..data.processors import load_processor, loading, takes_images
from ..errors import DropAutError, check_choice
from .base import Task


@cache
def all_tasks() -> dict[str, Task]:
    modules = (importlib.import_module(f"{__name__}.{found.name}") for found in pkgutil.iter_modules(__path__))
    return {module.TASK.name: module.TASK for module in modules if hasattr(module, "TASK")}


def task_named(name: str) -> Task:
    check_choice("--task", name, all_tasks())
    return all_tasks()[name]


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
