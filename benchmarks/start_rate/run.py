"""What a starting rate of element dropout costs a pretrained ViT, on validation rows of CIFAR-10 and CIFAR-100.

The runs are `cifar10-vit-tiny` with Bottleneck, cut down to 60 steps on images of 64 pixels. No test row is scored.
Runs that runs.csv already holds are not repeated.

    python -m benchmarks.start_rate.run --data FOLDER
"""

import argparse
import itertools
import tempfile
from dataclasses import replace
from pathlib import Path

import pandas as pd
import timm
from transformers import AutoConfig, AutoModelForImageClassification, TimmWrapperImageProcessor

from hf_dropaut.cli.training.arguments import read_recipe, settings_from
from hf_dropaut.cli.training.fit import fit, start_accelerator
from hf_dropaut.cli.training.setup import set_up

RECIPE = "cifar10-vit-tiny"
SIDE = 64
SHORT_RUN = {"recipe": RECIPE, "variant": "bottleneck", "max_steps": 60, "max_train_samples": 1920}
COLUMNS = ["data", "seed", "rate", "validation_accuracy", "validation_loss"]


def save_for_small_images(folder: Path) -> None:
    """Save the recipe's model with its position embeddings resampled for images of `SIDE` pixels."""
    name = read_recipe(RECIPE)["model_name_or_path"]
    config = AutoConfig.from_pretrained(name, model_args={"img_size": SIDE})
    config.pretrained_cfg |= {"input_size": [3, SIDE, SIDE], "crop_pct": 1.0}
    model = AutoModelForImageClassification.from_config(config)
    pretrained = timm.create_model(name.removeprefix("timm/"), pretrained=True, img_size=SIDE)
    model.timm_model.load_state_dict(pretrained.state_dict())
    model.save_pretrained(folder)
    TimmWrapperImageProcessor(config.pretrained_cfg, config.architecture).save_pretrained(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="A folder that holds cifar10 and cifar100.")
    parser.add_argument("--rates", type=float, nargs="+", default=[0, 0.001, 0.01])
    parser.add_argument("--runs", type=Path, default=Path(__file__).with_name("runs.csv"))
    args = parser.parse_args()
    rows = pd.read_csv(args.runs).to_numpy().tolist() if args.runs.exists() else []

    with tempfile.TemporaryDirectory() as base:
        save_for_small_images(Path(base))
        accelerator = start_accelerator(Path(base), None)
        for data, seed in itertools.product(("cifar10", "cifar100"), (1, 2, 3)):
            flags = {"model_name_or_path": base, "dataset_name": str(args.data / data), "seed": seed}
            settings = settings_from(SHORT_RUN | flags | {"max_eval_samples": 2000, "max_test_samples": 100})
            missing = [rate for rate in args.rates if [data, seed, rate] not in [row[:3] for row in rows]]
            if not missing:
                continue
            setup = set_up(settings)
            for rate in missing:
                loop, progress = fit(accelerator, setup, replace(settings, drop_rate=rate))
                loop.steering.abandon()
                scores = progress.best_metrics()
                rows.append([data, seed, rate, scores["accuracy"], scores[setup.data.task.loss_metric]])
                pd.DataFrame(rows, columns=COLUMNS).round(5).to_csv(args.runs, index=False)

    accuracy = 100 * pd.read_csv(args.runs).pivot(index=["data", "seed"], columns="rate", values="validation_accuracy")
    print("Points of validation accuracy that each rate costs, over the seeds:")
    print(accuracy.rsub(accuracy[0], axis=0).groupby("data").agg(["mean", "std"]).T.round(2))


if __name__ == "__main__":
    main()
