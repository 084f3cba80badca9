"""From settings to a processor, prepared examples and a patched model."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING,
    MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    AutoConfig,
    AutoImageProcessor,
    AutoModelForImageClassification,
    AutoModelForSequenceClassification,
    AutoTokenizer,
)

from ..data.batching import Examples
from ..data.images import ImageExamples, fit_image_processor
from ..data.settings import DataSettings
from ..data.splits import Splits
from ..data.text import TextExamples, train_wordpiece, with_clean_up
from ..errors import DropAutError
from ..inference import export_plain
from ..patching import patch_model
from ..patching.configs import PatchedConfig, read_record
from .settings import TrainSettings

DEFAULT_MAX_LENGTH = 512


@dataclass(frozen=True)
class Data:
    train: Examples
    validation: Examples
    test: Examples
    classes: list[str]
    processor: Any  # a tokenizer or an image processor


@contextmanager
def loading(name: str) -> Iterator[None]:
    """Turn Transformers' many loading errors into one line."""
    if not Path(name).exists() and (Path(name).is_absolute() or name.startswith(".") or name.count("/") > 1):
        raise DropAutError(f"{name}: no such folder. Give a model's folder or its Hub id.")
    try:
        yield
    except DropAutError:
        raise
    except Exception as error:
        raise DropAutError(f"{name} cannot be loaded: {error}") from error


def auto_class(is_image: bool) -> Any:
    return AutoModelForImageClassification if is_image else AutoModelForSequenceClassification


def takes_images(config: Any) -> bool:
    return type(config) in MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING


def load_processor(name: str, config: Any) -> Any:
    with loading(name):
        processor = (AutoImageProcessor if takes_images(config) else AutoTokenizer).from_pretrained(name)
    if not takes_images(config) and len(processor) <= len(set(processor.all_special_ids)):
        raise DropAutError(f"{name} has no tokenizer files. Save the tokenizer there with tokenizer.save_pretrained.")
    return processor


def load_classifier(name: str) -> tuple[Any, Any]:
    """A trained model in eval mode, and its processor."""
    with loading(name):
        config = AutoConfig.from_pretrained(name)
        model, info = auto_class(takes_images(config)).from_pretrained(name, output_loading_info=True)
    if info["missing_keys"]:
        raise DropAutError(f"{name} has no trained classifier: {min(info['missing_keys'])} is missing. Train it first.")
    return model, load_processor(name, config)


def build_config(settings: TrainSettings) -> Any:
    name = settings.model_name_or_path or f"--model_type {settings.model_type}"
    if settings.model_type and settings.model_type not in CONFIG_MAPPING:
        raise DropAutError(f"{name} is unknown. Use a Transformers model type, such as bert or vit.")
    overrides = settings.overrides()
    with loading(name):
        config = AutoConfig.for_model(settings.model_type) if settings.model_type else AutoConfig.from_pretrained(name)
        for key in overrides:
            if not hasattr(config, key):
                raise DropAutError(f"--config_overrides: {type(config).__name__} has no setting {key!r}.")
        if settings.model_type:
            return AutoConfig.for_model(settings.model_type, architectures=[], **overrides)
        config.update(overrides)
    return config


def check_modality(config: Any, splits: Splits) -> None:
    is_image = splits.train.columns.is_image
    if type(config) not in (
        MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING if is_image else MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
    ):
        kind, example = (
            ("images", "google/vit-base-patch16-224") if is_image else ("texts", "google-bert/bert-base-uncased")
        )
        raise DropAutError(f"The data are {kind}, which a {config.model_type} model cannot classify. Try {example}.")


def build_processor(settings: TrainSettings, config: Any, splits: Splits) -> Any:
    """The pretrained model's processor, or one fitted to the training split. `config` is adapted to it."""
    name = settings.model_name_or_path
    if splits.train.columns.is_image:
        if name:
            return load_processor(name, config)
        size = getattr(config, "image_size", 224)
        return fit_image_processor(splits.train, size, normalize=not settings.no_image_normalization)
    if name:
        tokenizer = load_processor(name, config)
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    else:
        tokenizer = train_wordpiece(splits.train, config.vocab_size, clean=settings.clean_text)
        config.update(
            {
                "vocab_size": len(tokenizer),
                "eos_token_id": tokenizer.sep_token_id,
                "bos_token_id": tokenizer.cls_token_id,
            }
        )
        if getattr(config, "type_vocab_size", 0) < 2:
            tokenizer.model_input_names = ["input_ids", "attention_mask"]
    config.pad_token_id = tokenizer.pad_token_id
    if config.is_encoder_decoder and getattr(config, "decoder_start_token_id", None) is None:
        config.decoder_start_token_id = tokenizer.pad_token_id
    if settings.clean_text:
        tokenizer = with_clean_up(tokenizer)
    tokenizer.model_max_length = token_limit(config, settings.max_length)
    return tokenizer


def token_limit(config: Any, wanted: int | None) -> int:
    limit = getattr(config, "max_position_embeddings", None) or wanted or DEFAULT_MAX_LENGTH
    if "roberta" in config.model_type:  # its positions start after the padding id
        limit -= config.pad_token_id + 1
    if wanted and wanted > limit:
        raise DropAutError(f"--max_length {wanted} is over this model's limit of {limit} tokens. Use {limit} or less.")
    return wanted or min(limit, DEFAULT_MAX_LENGTH)


def prepare_data(settings: DataSettings, splits: Splits, processor: Any) -> Data:
    parts = (splits.train, splits.validation, splits.test)
    train, validation, test = (
        ImageExamples(part, processor, settings.augmentation or ())
        if part.columns.is_image
        else TextExamples(part, processor)
        for part in parts
    )
    return Data(train, validation, test, splits.classes, processor)


def build_model(settings: TrainSettings, config: Any, data: Data) -> Any:
    """A patched classifier in fp32. A model that was already patched with the same settings carries on as it is."""
    config.id2label = dict(enumerate(data.classes))
    config.label2id = {name: index for index, name in config.id2label.items()}
    config.problem_type = "single_label_classification"
    example, name = data.train.batch([0, 0]), settings.model_name_or_path
    auto = auto_class("pixel_values" in example)
    with loading(name or f"--model_type {settings.model_type}"):
        if name:
            model = auto.from_pretrained(name, config=config, dtype=torch.float32, ignore_mismatched_sizes=True)
        else:
            model = auto.from_config(config)
    dropaut = settings.dropaut()
    if not isinstance(config, PatchedConfig):
        patch_model(model, dropaut, example_inputs=example)
    elif read_record(config).settings != dropaut:
        model = patch_model(export_plain(model), dropaut, example_inputs=example)
    if settings.gradient_checkpointing:
        if not model.supports_gradient_checkpointing:
            raise DropAutError(f"{config.model_type} does not support --gradient_checkpointing. Leave the flag out.")
        model.gradient_checkpointing_enable()
    return model
