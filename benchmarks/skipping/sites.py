"""What fewer sites cost: the divergence from the pass on all tokens, on validation rows, at the default share."""

import argparse
from dataclasses import replace
from pathlib import Path

import torch

import hf_dropaut as hd
from benchmarks.skipping.accuracy import stock_run
from benchmarks.skipping.tasks import TASKS, Data, predict
from hf_dropaut import skipping


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("sites", nargs="+", help="the blocks that have a site before them, as in 4,7,10")
    parser.add_argument("--data", type=Path, required=True, help="a folder with a subfolder for each data set")
    parser.add_argument("--weights", type=Path, required=True, help="a stock run's file, as accuracy.py keeps it")
    parser.add_argument("--rows", type=int, nargs=2, default=[100, 300], help="to fit to, and to judge on")
    args = parser.parse_args()
    task, (fitted, judged) = TASKS[args.task], args.rows
    data = Data(task, args.data)
    model = stock_run(task, data, 14, args.weights)
    rows = data.validation[fitted : fitted + judged]
    full = predict(model, task, data.batches(rows))[0].log_softmax(-1)
    default = skipping.config_for(model, True)
    for sites in args.sites:
        skipping.detach(model)
        skipping.attach(model, replace(default, blocks=tuple(map(int, sites.split(",")))))
        fit = hd.fit_skipping(model, list(data.batches(data.validation[:fitted])), default.share)
        found = predict(model, task, data.batches(rows))[0].log_softmax(-1)
        divergence = torch.kl_div(found, full, log_target=True).sum(1)
        error = divergence.std() / len(rows) ** 0.5
        print(f'{args.task},"{sites}",{fit.way},{fit.skipped:.2f},{divergence.mean():.4f},{error:.4f}', flush=True)


if __name__ == "__main__":
    main()
