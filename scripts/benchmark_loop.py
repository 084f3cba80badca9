"""Examples a second of `hf-dropaut train`'s loop and of a stock `Trainer` script, and the time that steering takes.

Both train a recipe's model on the same rows, with the same batch size, schedule and precision, and are scored on the
same test rows. Each is timed from the raw data set to the trained weights, with an empty cache: our time includes
steering, validation after each epoch and checkpoints. The stock script follows Transformers' task guides.
"""

import argparse
import copy
import statistics
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import torch
from torchvision import transforms
from transformers import DataCollatorWithPadding, DefaultDataCollator, Trainer, TrainingArguments, set_seed

from hf_dropaut.data.splits import Splits
from hf_dropaut.training.arguments import parse_settings
from hf_dropaut.training.checkpoints import Checkpoints
from hf_dropaut.training.fit import fit, start_accelerator
from hf_dropaut.training.loop import TrainingLoop
from hf_dropaut.training.metrics import score
from hf_dropaut.training.settings import TrainSettings
from hf_dropaut.training.setup import Setup, prepare_data, set_up


class TimedLoop(TrainingLoop):
    steering_seconds = 0.0

    def _steer(self) -> dict[str, float]:
        start = time.perf_counter()
        shown = super()._steer()
        self.steering_seconds += time.perf_counter() - start
        return shown


def stock_data(splits: Splits, processor: Any, flip: bool) -> tuple[Any, Any]:
    split = splits.train
    (column,), rows = split.columns.inputs, split.table.rows.select(split.indices)
    rows = rows.select_columns([column]).add_column("label", split.labels.tolist())
    if not split.columns.is_image:
        rows = rows.map(lambda batch: processor(batch[column], truncation=True), batched=True, remove_columns=column)
        return rows, DataCollatorWithPadding(processor)
    steps = [transforms.Resize((processor.size["height"], processor.size["width"]))]
    steps += [transforms.RandomHorizontalFlip()] * flip
    transform = transforms.Compose(
        [*steps, transforms.ToTensor(), transforms.Normalize(processor.image_mean, processor.image_std)]
    )

    def prepare(batch: dict[str, Any]) -> dict[str, Any]:
        return {"pixel_values": [transform(image.convert("RGB")) for image in batch[column]], "label": batch["label"]}

    return rows.with_transform(prepare), DefaultDataCollator()


def train_stock(settings: TrainSettings, setup: Setup, folder: Path) -> Any:
    """With `nn.Dropout(0.1)` at the sites that patching uses, since ours drop there too."""
    config, splits, processor = copy.deepcopy(setup.config), setup.splits, setup.data.processor
    config.hidden_dropout_prob = 0.1
    auto, name = setup.data.task.head(config, splits.train.columns.is_image).auto_class, settings.model_name_or_path
    model = (
        auto.from_pretrained(name, config=config, ignore_mismatched_sizes=True) if name else auto.from_config(config)
    )
    rows, collator = stock_data(splits, processor, "flip" in (settings.augmentation or ()))
    shared = ("num_train_epochs", "per_device_train_batch_size", "learning_rate", "lr_scheduler_type", "weight_decay")
    arguments = TrainingArguments(
        str(folder),
        warmup_steps=settings.warmup_ratio,
        bf16=settings.mixed_precision == "bf16",
        use_cpu=not torch.accelerator.is_available(),
        remove_unused_columns=False,
        **{name: getattr(settings, name) for name in (*shared, "label_smoothing_factor", "seed")},
    )
    Trainer(model, arguments, collator, rows).train()
    return model


def one_round(settings: TrainSettings, folder: Path) -> dict[str, float]:
    setup = set_up(settings)
    splits, test = setup.splits, setup.data.test
    set_seed(settings.seed)
    start = time.perf_counter()
    stock = train_stock(settings, setup, folder / "stock")
    middle = time.perf_counter()
    accelerator = start_accelerator(folder, settings.mixed_precision)
    unscored = prepare_data(settings, replace(splits, test=splits.test.subset(np.arange(1))), setup.data.processor)
    checkpoints = Checkpoints(accelerator, folder, {}, settings.save_total_limit)
    loop: Any = fit(accelerator, replace(setup, data=unscored), settings, checkpoints, loop_class=TimedLoop)[0]
    end, examples = time.perf_counter(), settings.num_train_epochs * len(splits.train)
    return {
        "Stock, examples a second": examples / (middle - start),
        "Ours, examples a second": examples / (end - middle),
        "Ratio": (middle - start) / (end - middle),
        "Steering, % added": 100 * loop.steering_seconds / (loop.progress.seconds - loop.steering_seconds),
        "Stock, test accuracy": 100 * score(stock, test, settings.eval_batch_size)["accuracy"],
        "Ours, test accuracy": 100 * score(loop.model, test, settings.eval_batch_size)["accuracy"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags are those of hf-dropaut train.")
    parser.add_argument("--rounds", type=int, default=3, help="each with its own seed, from 1")
    args, flags = parser.parse_known_args()
    settings, rounds = parse_settings(flags), []
    datasets.disable_caching()
    for seed in range(1, args.rounds + 1):
        with tempfile.TemporaryDirectory() as folder:
            rounds.append(one_round(replace(settings, seed=seed), Path(folder)))
    for name in rounds[0]:
        values = [figures[name] for figures in rounds]
        print(f"| {name} | {statistics.median(values):,.2f} ({min(values):,.2f} to {max(values):,.2f}) |")


if __name__ == "__main__":
    main()
