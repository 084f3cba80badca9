"""Pretrained models in a stock `Trainer`, with and without `hd.steer(trainer)`.

Each finished run is added to a CSV file, so the same command resumes.
"""

import argparse
import itertools
from contextlib import suppress
from pathlib import Path

import torch
import transformers as tf

from benchmarks.pretrained.rivals import RIVAL_TASKS, at_convergence, at_equal_time, on_every_seed
from benchmarks.pretrained.runs import FOLDER, Figures, MissingRunError, Table, Trial, train_and_score
from benchmarks.pretrained.tasks import TASKS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a folder with a subfolder for each data set")
    parser.add_argument("--tasks", nargs="+", choices=TASKS)
    parser.add_argument("--rivals", action="store_true", help="tune the stock run, short and at convergence")
    parser.add_argument("--bf16", action="store_true", help="faster on a GPU, or on a CPU with bf16 instructions")
    parser.add_argument("--output_dir", type=Path, default=FOLDER)
    args = parser.parse_args()
    if not torch.cuda.is_available():
        torch.set_num_threads(1)
        torch.set_flush_denormal(True)
        torch.backends.cuda.enable_flash_sdp(False)  # a CPU's too, which takes half as long again on such short rows
    tf.logging.set_verbosity_error()
    tf.logging.disable_progress_bar()
    table = Table(args.output_dir / ("rivals.csv" if args.rivals else "runs.csv"))

    def train(trial: Trial) -> Figures:
        with suppress(MissingRunError):
            return table.read(trial)
        figures = train_and_score(trial, args.data, args.bf16)
        table.add(trial, figures)
        print(trial, figures, flush=True)
        return figures

    if args.rivals:
        for task, tune in itertools.product(args.tasks or RIVAL_TASKS, (at_equal_time, at_convergence)):
            stock, steered = tune(task, train)
            on_every_seed(stock, steered, train)
    else:
        for task in args.tasks or TASKS:
            on_every_seed(Trial.usual(task), Trial.usual(task, steered=True), train)


if __name__ == "__main__":
    main()
