"""`hf-dropaut train`."""

from collections.abc import Sequence
from pathlib import Path

from ..reporting.summary import summary
from ..tasks import task_named
from ..training.arguments import Parser, settings_from
from ..training.run import train
from ..training.settings import TrainSettings


def main(argv: Sequence[str]) -> None:
    flags = Parser(TrainSettings, "hf-dropaut train").given(argv)
    settings = settings_from(flags)
    results = train(settings, typed=flags)
    if results is None:
        return
    if results["run"]["still_improving"]:
        longer = f"--num_train_epochs {2 * results['run']['epochs']:.3g}"
        if settings.max_steps:
            longer = f"--max_steps {2 * settings.max_steps}"
        print(f"Validation was still improving at the last epoch. For a better model, try {longer}.")
    print(*summary(task_named(results["run"]["task"]), results, Path(str(settings.output_dir))), sep="\n")
