"""`hf-dropaut export`."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hf_dropaut.errors import DropAutError
from hf_dropaut.inference.export import export_plain
from hf_dropaut.onnx import FULL

from .. import migrations
from ..data.settings import DataSettings
from ..ignored_flags import Job
from ..reporting.card import check_licence
from ..sharing.onnx_files import add_onnx, check_exportable, judging_batches
from ..sharing.publish import write_shared
from ..storage.disk import locked, needing_room
from ..storage.folders import check_replaceable, load_with_sites, read_results
from ..storage.ownership import staged
from ..tasks import Task
from ..training.arguments import RECIPE_FILE, read_recipe
from ..training.settings import TrainSettings
from .common import add_licence, add_reading, model_parser, refuse_ignored_flags, sample_inputs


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
    elif not args.onnx:
        raise DropAutError("--input_file would have no effect: it needs --onnx. Add that, or leave it out.")
    source, target = Path(args.model), args.output_dir
    if target.resolve() == source.resolve():
        raise DropAutError(f"The export would replace the run in {source}. Choose another folder.")
    check_licence(args.license)
    with locked(target):
        check_replaceable(target, overwrite=args.overwrite_output_dir)
        task, model, processor = load_with_sites(args.model)
        if args.onnx:
            check_exportable(task)
        batches = sample_inputs(args, model.config, processor)[0] if args.input_file else None
        plain = export_plain(model)
        with needing_room(target), staged(target) as stage:
            write_shared(stage, source, task, model, processor, plain, args.license, repo=None)
        if batches is not None:
            add_onnx(target, batches)
        elif args.onnx and not (target / FULL).is_file():
            add_onnx(target, *_own_rows(source, task, processor))
    print(f"Saved to {target}")


def _own_rows(folder: Path, task: Task, processor: Any) -> tuple[Any, Any]:
    """The run's validation batches and its test set, if its recipe still gives them."""
    results = read_results(folder)
    try:
        if not (folder / RECIPE_FILE).is_file() or "run" not in results or "scored_on" in results:
            raise DropAutError(f"{folder} has no {RECIPE_FILE} of the run that scored it.")
        run = TrainSettings(**migrations.recipe_of_run(read_recipe(str(folder / RECIPE_FILE))))
        splits = task.splits(run.only(DataSettings), run.seed)
        if {name: len(part) for name, part in splits.parts().items()} != results["run"]["examples"]:
            raise DropAutError("the run's data have changed.")
        validation, test = (task.examples(part, processor, ()) for part in (splits.validation, splits.test))
    except (DropAutError, OSError) as error:
        warnings.warn(f"There are no rows to check an int8 file on: {error} Give some with --input_file.", stacklevel=2)
        return None, None
    return judging_batches(validation), test
