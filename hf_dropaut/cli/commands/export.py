"""`hf-dropaut export`."""

import argparse
import copy
import warnings
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from hf_dropaut.errors import DropAutError

from .. import migrations
from ..data.settings import DataSettings
from ..ignored_flags import Job
from ..sharing.onnx_files import judging_batches
from ..sharing.publish import export
from ..storage.folders import read_results
from ..tasks import Task
from ..training.arguments import RECIPE_FILE, read_recipe
from ..training.settings import TrainSettings
from .common import add_licence, add_reading, model_parser, reading_of, refuse_ignored_flags, sample_inputs


def main(argv: Sequence[str]) -> None:
    parser = model_parser("export")
    parser.add_argument("output_dir", type=Path)
    parser.add_argument("--overwrite_output_dir", action="store_true")
    parser.add_argument("--onnx", action="store_true", help="also write onnx/model.onnx, and if it passes an int8 file")
    parser.add_argument(
        "--input_file", type=Path, help="rows to check int8 on, as for predict; by default, the run's validation rows"
    )
    add_licence(parser)
    add_reading(parser)
    args = parser.parse_args(argv)
    if args.input_file is None:
        refuse_ignored_flags(Job(args, layouts=()))
    elif args.onnx:
        reading_of(args)
    else:
        raise DropAutError("--input_file would have no effect: it needs --onnx. Add that, or leave it out.")
    export(
        Path(args.model),
        args.output_dir,
        overwrite=args.overwrite_output_dir,
        licence=args.license,
        onnx_rows=partial(_rows, args) if args.onnx else None,
        renew_onnx=args.input_file is not None,
    )
    print(f"Saved to {args.output_dir}")


def _rows(args: argparse.Namespace, task: Task, config: Any, processor: Any) -> tuple[Any, Any]:
    if args.input_file:
        return sample_inputs(args, config, processor)[0], None
    try:
        return _own_rows(Path(args.model), task, copy.deepcopy(processor))
    except (DropAutError, OSError) as error:
        warnings.warn(f"There are no rows to check an int8 file on: {error} Give some with --input_file.", stacklevel=2)
        return None, None


def _own_rows(folder: Path, task: Task, processor: Any) -> tuple[Any, Any]:
    """The run's validation batches and its test set, read again by its recipe."""
    results = read_results(folder)
    if not (folder / RECIPE_FILE).is_file() or "run" not in results or "scored_on" in results:
        raise DropAutError(f"{folder} has no {RECIPE_FILE} of the run that scored it.")
    run = TrainSettings(**migrations.recipe_of_run(read_recipe(str(folder / RECIPE_FILE))))
    splits = task.splits(run.only(DataSettings), run.seed)
    if {name: len(part) for name, part in splits.parts().items()} != results["run"]["examples"]:
        raise DropAutError("the run's data have changed since.")
    validation, test = (task.examples(part, processor, ()) for part in (splits.validation, splits.test))
    return judging_batches(validation), test
