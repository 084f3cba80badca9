"""`hf-dropaut train`."""

from collections.abc import Sequence

from ..tasks import task_named
from ..training.arguments import parse_settings
from ..training.run import train
from .common import print_results


def main(argv: Sequence[str]) -> None:
    settings = parse_settings(argv)
    if results := train(settings):
        print_results(task_named(results["run"]["task"]), results)
        print(f"Saved to {settings.output_dir}")
