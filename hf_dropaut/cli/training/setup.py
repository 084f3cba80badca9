"""The one set-up of a run, which every command shares: its task, its data, and its model."""

import copy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from transformers import CONFIG_MAPPING, AutoConfig

from hf_dropaut.errors import DropAutError
from hf_dropaut.inference import export_plain
from hf_dropaut.layers import named_layers
from hf_dropaut.layers.config import DropAutConfig
from hf_dropaut.patching.configs import PatchedConfig, read_record
from hf_dropaut.patching.patch import patch_model
from hf_dropaut.saved.files import loading
from hf_dropaut.saved.learned import Learned
from hf_dropaut.sites.modules import is_linear, walk

from ..data.batching import Examples
from ..data.processors import image_processor, text_processor
from ..data.settings import DataSettings
from ..data.splits import Splits, with_validation_in_train
from ..ignored_flags import Job, changed_flags, refuse_ignored
from ..tasks import Task, classification, infer_task, task_named
from .checkpoints import find_checkpoint
from .known_classes import keep_known_rows
from .settings import ModelSettings, TrainSettings


@dataclass(frozen=True)
class Data:
    task: Task
    train: Examples
    validation: Examples
    test: Examples
    classes: list[str]
    processor: Any  # a tokenizer or an image processor


@dataclass(frozen=True)
class Setup:
    """What does not depend on the dropout or on the optimiser."""

    source: ModelSettings
    config: Any
    splits: Splits
    data: Data
    all_data: Data | None  # with the validation examples in `train`, for retraining
    known_classes: list[str]  # those of the model as it was saved


def task_of(settings: TrainSettings) -> Task:
    return infer_task(settings.only(DataSettings)) if settings.task is None else task_named(settings.task)


def set_up(settings: TrainSettings) -> Setup:
    task = task_of(settings)
    source = settings.only(ModelSettings)
    reading = settings.only(DataSettings)
    name = source.model_name_or_path
    config = _build_config(source)
    splits = task.splits(reading, settings.seed)
    task.head(config, splits.train.columns.is_image)
    checkpoint = find_checkpoint(settings.resume_from_checkpoint, Path(settings.output_dir or ""))
    if not checkpoint:  # a run goes on with the flags that it began with
        columns = splits.train.columns
        layouts = {part.table.layout for part in splits.parts().values()}
        refuse_ignored(Job(settings, task, columns.is_image, len(columns.inputs), layouts), changed_flags(reading))
    if splits.train.columns.is_image:
        processor = image_processor(name, config, splits.train, normalize=not reading.no_image_normalization)
    else:
        processor = text_processor(
            name, config, splits.train, clean=reading.clean_text, max_length=reading.max_length, checkpoint=checkpoint
        )
    known_classes = [str(label) for _, label in sorted(config.id2label.items())]
    task.configure(config, splits)
    everything = with_validation_in_train(splits) if settings.retrain_on_all else None
    all_data = prepare_data(reading, everything, processor, task) if everything else None
    return Setup(source, config, splits, prepare_data(reading, splits, processor, task), all_data, known_classes)


def prepare_data(settings: DataSettings, splits: Splits, processor: Any, task: Task = classification.TASK) -> Data:
    parts = (splits.train, splits.validation, splits.test)
    train, validation, test = (task.examples(part, processor, settings.augmentation or ()) for part in parts)
    return Data(task, train, validation, test, splits.classes, processor)


def _build_config(source: ModelSettings) -> Any:
    name = source.model_name_or_path or f"--model_type {source.model_type}"
    if source.model_type and source.model_type not in CONFIG_MAPPING:
        raise DropAutError(f"{name} is unknown. Use a Transformers model type, such as bert or vit.")
    overrides = source.overrides()
    with loading(name):
        config = AutoConfig.for_model(source.model_type) if source.model_type else AutoConfig.from_pretrained(name)
        for key in overrides:
            if not hasattr(config, key):
                raise DropAutError(f"--config_overrides: {type(config).__name__} has no setting {key!r}.")
        if source.model_type:
            return AutoConfig.for_model(source.model_type, architectures=[], **overrides)
        config.update(overrides)
    return config


def build_model(setup: Setup, dropout: DropAutConfig | None) -> Any:
    """A model in fp32: patched, or stock if `dropout` is None. One that has the same patch carries on as it is."""
    source = setup.source
    name = source.model_name_or_path
    config = copy.deepcopy(setup.config)
    example = setup.data.train.batch([0, 0])
    auto = setup.data.task.head(config, "pixel_values" in example).auto_class

    def load(config: Any) -> Any:
        return auto.from_pretrained(name, config=config, dtype=torch.float32, ignore_mismatched_sizes=True)

    with loading(name or f"--model_type {source.model_type}"):
        model = load(config) if name else auto.from_config(config)
    if name:
        keep_known_rows(model, setup.data.classes, setup.known_classes, load)
    learned = Learned.beside(name) if name and dropout and not isinstance(config, PatchedConfig) else None
    if dropout is None:
        model = export_plain(model) if isinstance(config, PatchedConfig) else model
    elif learned and _agrees(learned.record.settings, dropout):
        learned.carry_over(model, source.overrides())
    elif not isinstance(config, PatchedConfig):
        patch_model(model, dropout, example_inputs=example)
    elif not _agrees(read_record(config).settings, dropout):
        model = patch_model(export_plain(model), dropout, example_inputs=example)
    setup.data.task.prepare(model, setup.data.processor)
    model.config.architectures = [type(model).__name__]  # by which a checkpoint shows its task
    if source.gradient_checkpointing:
        if not model.supports_gradient_checkpointing:
            raise DropAutError(f"{config.model_type} does not support --gradient_checkpointing. Leave the flag out.")
        model.gradient_checkpointing_enable()
    return _with_lora(model, source.lora_r, source.lora_alpha) if source.lora else model


def _agrees(saved: DropAutConfig | None, wanted: DropAutConfig) -> bool:
    """What the user left at its default is as the saved model has it."""
    if saved is None or saved.is_steered != wanted.is_steered:
        return False
    variant = saved.variant if wanted.has_default_variant else wanted.variant
    if wanted.rate_if_zero not in (None, saved.rate_if_zero or 0.0):
        return False
    return saved == replace(wanted, variant=variant, kinds=wanted.kinds or saved.kinds, rate_if_zero=saved.rate_if_zero)


def _with_lora(model: Any, rank: int, alpha: float) -> Any:
    """Adapters on the backbone's linear layers. The head trains whole, unless it is a language model's."""
    from peft import LoraConfig, get_peft_model

    modules, output = dict(walk(model)), model.get_output_embeddings()
    backbone = set(model.base_model.modules())
    sinks = {layer.site.sink for layer in named_layers(model).values() if layer.site.head}
    heads = {
        path: m for path, m in modules.items() if m not in backbone or path in sinks or "pooler" in path.split(".")
    }
    trained = [p for m in heads.values() if output is None for p in m.parameters(recurse=False) if p.requires_grad]
    targets = [
        path
        for path, module in modules.items()
        if path not in heads and (is_linear(module) or (type(module).__name__ == "Conv2d" and module.groups == 1))
    ]
    is_transposed = any(type(modules[path]).__name__ == "Conv1D" for path in targets)
    adapted = get_peft_model(
        model, LoraConfig(r=rank, lora_alpha=alpha, target_modules=targets, fan_in_fan_out=is_transposed)
    )
    for parameter in trained:
        parameter.requires_grad_(True)
    return adapted
