"""What the commands share."""

import argparse
from collections import defaultdict
from collections.abc import Mapping
from statistics import fmean
from typing import Any

from hf_dropaut.cli import COMMANDS, OneLineParser
from hf_dropaut.layers.kinds import ELEMENT, KINDS

from ..tasks import Task


def model_parser(command: str) -> argparse.ArgumentParser:
    parser = OneLineParser(prog=f"hf-dropaut {command}", description=COMMANDS[command])
    parser.add_argument("model", help="a saved model, such as the --output_dir of a run")
    return parser


def add_licence(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--license", help="for the model card, such as apache-2.0; by default, the run's")


def print_results(task: Task, results: Mapping[str, Any]) -> None:
    name, metric = task.headline, task.metrics[task.headline]
    validation, test = (format(results[f"{split}_{name}"], metric.style) for split in ("validation", "test"))
    print(f"{metric.title}: {validation} on validation, {test} on test")
    if results["scale_vectors"]:
        print(f"Without scale vectors: {results['test_uniform'][name]:{metric.style}} on test")
    kinds = defaultdict(list)
    for site, rate in results["drop_rates"].items():
        kinds[next((kind for kind in KINDS if site.rpartition(".")[2] == kind), ELEMENT)].append(rate)
    print("Drop rates:", ", ".join(f"{kind} {fmean(rates):.3f}" for kind, rates in kinds.items()))
