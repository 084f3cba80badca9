"""What a recipe's command costs besides training, worked out from a few minutes of CPU time.

The command reads its whole data set and validates on all its validation rows, but trains for a few steps. The stages
after training then run on a slice of each split, and their rows are counted. The full-size figures are those counts
scaled up, times the measured cost of a row.

    python benchmarks/run_stages/measure.py imdb-minilm stanfordnlp/imdb >> benchmarks/run_stages/runs.csv
"""

import argparse
import contextlib
import sys
import tempfile
import time
from collections import Counter, defaultdict
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import numpy as np

from hf_dropaut.cli import main as command
from hf_dropaut.cli.training import finish, run
from hf_dropaut.cli.training.loop import TrainingLoop
from hf_dropaut.cli.training.settings import TrainSettings

SLICES = {"train": 128, "validation": 64, "test": 256}
COLUMNS = "recipe,training_s,test_pass_s,other_passes_s,fixed_s,test_passes,validation_passes,fitted_rows,ratio"
seconds = defaultdict[str, float](float)
rows_read = Counter[str]()
sizes: dict[str, int] = {}


class Slice:
    """The first rows of a split, which counts how many are read."""

    def __init__(self, name: str, examples: Any) -> None:
        self.name = name
        self.examples = examples
        self.labels = examples.labels[: SLICES[name]]
        self.lengths = None if examples.lengths is None else examples.lengths[: SLICES[name]]

    def batch(self, indices: list[int], seed: int | None = None) -> Any:
        rows_read[self.name] += len(indices)
        return self.examples.batch(indices, seed)


def timed(owner: Any, name: str) -> Any:
    function = getattr(owner, name)

    def call(*args: Any, **kwargs: Any) -> Any:
        start = time.process_time()
        result = function(*args, **kwargs)
        seconds[name] += time.process_time() - start
        return result

    return patch.object(owner, name, call)


def finish_on_slices(
    model: Any, steering: Any, setup: Any, settings: TrainSettings, whole: Any = run._finish_and_score
) -> Any:
    data = setup.data
    sizes.update({name: len(getattr(data, name).labels) for name in SLICES}, batch=settings.per_device_train_batch_size)
    sliced = replace(data, **{name: Slice(name, getattr(data, name)) for name in SLICES})
    setup.splits.test_in_train()  # at full size, for its cost
    with (
        patch.object(type(setup.splits), "test_in_train", lambda _: np.zeros(SLICES["test"], bool)),
        patch.object(steering, "finish", lambda: finish.calibrate_on_validation(model, sliced, sizes["batch"], 0)),
    ):
        return whole(model, steering, replace(setup, data=sliced), settings)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog=COLUMNS)
    parser.add_argument("recipe", help="one that trains for one epoch")
    parser.add_argument("dataset")
    parser.add_argument("--steps", type=int, default=12)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        stack.enter_context(contextlib.redirect_stdout(sys.stderr))
        stack.enter_context(timed(TrainingLoop, "_step"))
        stack.enter_context(timed(TrainingLoop, "_validate"))
        stack.enter_context(patch.object(run, "_finish_and_score", finish_on_slices))
        flags = ["--recipe", args.recipe, "--dataset_name", args.dataset, "--max_steps", str(args.steps)]
        command(["train", *flags, "--variant", "bottleneck", "--keep_scale_vectors", "--output_dir", folder])

    row = seconds["_validate"] / sizes["validation"]
    training = seconds["_step"] / args.steps * sizes["train"] / sizes["batch"] + seconds["_validate"]
    passes = {name: rows_read[name] // SLICES[name] for name in SLICES}
    fitted = min(max(sizes["train"] // 4, finish.LEAST_FITTED_ROWS), finish.TRAINING_ROWS)
    others = row * (passes["train"] * fitted + passes["validation"] * sizes["validation"])
    others += row * (passes["test"] - 1) * sizes["test"]
    # All else counts as fixed: imports, reading the data, the steps of the fit, the checkpoint, the card and the plots.
    fixed = time.process_time() - seconds["_step"] - seconds["_validate"] - row * rows_read.total()
    test = row * sizes["test"]
    figures = (round(value) for value in (training, test, others, fixed))
    ratio = (training + test + others + fixed) / (training + test)
    print(args.recipe, *figures, passes["test"], passes["validation"], fitted, f"{ratio:.3f}", sep=",")


if __name__ == "__main__":
    main()
