"""The learning rate and the length of a run whose flags leave them open."""

import math
from dataclasses import replace

from transformers import PretrainedConfig

from .settings import TrainSettings

# A narrow model needs larger steps than a wide one. BERT-base's usual rate is the anchor.
BASE_WIDTH = 768
BASE_RATE = 5e-5
PRETRAINED_RATES = (1e-5, 3e-4)
LORA_FACTOR = 10
HIGHEST_RATE = 1e-3
WIDEST_AT_HIGHEST_RATE = 128  # from scratch
UNSTATED_WIDTH = 384  # for a config without `hidden_size`, such as a CNN's

LEAST_EPOCHS = 3
PRETRAINED_LENGTH = (1500, 20)  # the steps that are wanted, and the most epochs that are spent on them
NEW_LENGTH = (3000, 30)


def with_defaults(settings: TrainSettings, config: PretrainedConfig, rows: int, processes: int = 1) -> TrainSettings:
    """`settings` with a learning rate and a number of epochs, for this model and so many training rows."""
    return replace(
        settings,
        learning_rate=settings.learning_rate or _learning_rate(settings, config),
        num_train_epochs=settings.num_train_epochs or _epochs(settings, rows, processes),
    )


def _learning_rate(settings: TrainSettings, config: PretrainedConfig) -> float:
    width = getattr(config.get_text_config(), "hidden_size", None) or UNSTATED_WIDTH
    if settings.model_name_or_path:
        lowest, highest = PRETRAINED_RATES
        rate = min(max(BASE_RATE * (BASE_WIDTH / width) ** 2, lowest), highest)
        rate *= LORA_FACTOR if settings.lora else 1
    else:
        rate = HIGHEST_RATE * WIDEST_AT_HIGHEST_RATE / width
    return float(f"{min(rate, HIGHEST_RATE):.2g}")


def _epochs(settings: TrainSettings, rows: int, processes: int) -> float:
    """Too long a run costs only time, since the best epoch is kept."""
    if settings.max_steps:
        return float(LEAST_EPOCHS)
    steps, most_epochs = PRETRAINED_LENGTH if settings.model_name_or_path else NEW_LENGTH
    batch_size = settings.per_device_train_batch_size * settings.gradient_accumulation_steps * processes
    wanted = round(steps / math.ceil(rows / batch_size))
    return float(min(max(wanted, LEAST_EPOCHS), most_epochs))
