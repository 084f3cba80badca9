"""What the commands share."""

import argparse
from collections.abc import Mapping
from typing import Any

from ..cli import COMMANDS, OneLineParser
from ..tasks import Task


def model_parser(command: str) -> argparse.ArgumentParser:
    parser = OneLineParser(prog=f"hf-dropaut {command}", description=COMMANDS[command])
    parser.add_argument("model", help="a saved model, such as the --output_dir of a run")
    return parser


def print_results(task: Task, results: Mapping[str, Any]) -> None:
    name, metric = task.headline, task.metrics[task.headline]
    validation, test = (format(results[f"{split}_{name}"], metric.style) for split in ("validation", "test"))
    print(f"{metric.title}: {validation} on validation, {test} on test")
    if results["scale_vectors"]:
        print(f"Without scale vectors: {results['test_uniform'][name]:{metric.style}} on test")
    print("Drop rates:", ", ".join(f"{site} {rate:.3f}" for site, rate in results["drop_rates"].items()))
