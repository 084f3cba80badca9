"""`hf-dropaut predict`."""

import itertools
import json
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from tqdm.auto import tqdm

from accelerate import PartialState
from hf_dropaut.errors import DropAutError, check_count

from ..data.files import IMAGE_SUFFIXES, files_in
from ..data.formats import ROW, TABLE_SUFFIXES, format_of
from ..data.predictions import Source, as_json, beside, check_target, in_batches, write_rows
from ..data.processors import takes_images
from ..data.settings import DataSettings
from ..reporting.folders import read_results
from ..reporting.learned import load_with_sites
from .common import model_parser

BATCH_SIZE = 16
_READING = ("text_column", "text_pair_column", "image_column", "file_encoding")


def main(argv: Sequence[str]) -> None:
    parser = model_parser("predict")
    parser.add_argument(
        "inputs",
        nargs="*",
        help="texts or image files, or one data file or folder; by default, the lines of standard input",
    )
    parser.add_argument("--text_pair", nargs="+", help="the second text of each pair")
    parser.add_argument("--samples", type=int, help="average this many Monte Carlo samples, and add uncertainties")
    parser.add_argument("--mean", default="arithmetic", choices=["arithmetic", "geometric"])
    parser.add_argument("--input_file", type=Path, help="any file that train reads, or a folder of images")
    parser.add_argument("--output_file", type=Path, help="a .csv, .jsonl or .parquet file; by default, JSON is printed")
    parser.add_argument("--overwrite_output_file", action="store_true", help="replace earlier predictions")
    parser.add_argument("--batch_size", type=int, default=BATCH_SIZE)
    for name in _READING:
        parser.add_argument(f"--{name}", default=getattr(DataSettings, name), help="as for train")
    args = parser.parse_intermixed_args(argv)
    check_count("--batch_size", args.batch_size)
    how = {"samples": args.samples, "mean": args.mean, "batch_size": args.batch_size}
    if args.input_file is None and len(args.inputs) == 1 and _is_data(args.inputs[0], is_wanted=bool(args.output_file)):
        args.input_file = Path(args.inputs.pop())
    if args.input_file is None:
        if args.output_file:
            raise DropAutError("--output_file is for a whole file or folder. Name one with --input_file.")
        inputs = args.inputs or ([] if sys.stdin.isatty() else [line.strip() for line in sys.stdin if line.strip()])
        for row in predict(args.model, inputs, pairs=args.text_pair, **how):
            print(json.dumps(row))
        return
    if args.inputs or args.text_pair:
        raise DropAutError("Give either --input_file or texts, not both.")
    reading = DataSettings(train_file=str(args.input_file), **{name: getattr(args, name) for name in _READING})
    reading.check()
    source = Source.of(args.input_file, reading.file_encoding)
    if args.output_file:
        check_target(args.output_file, source.path, overwrite=args.overwrite_output_file)
        write_rows(args.output_file, predict_file(args.model, source, reading, **how), source.types)
        print(f"Saved {source.count:,} rows to {args.output_file}")
    else:
        sys.stdout.writelines(as_json(row) + "\n" for row in predict_file(args.model, source, reading, **how))


def _is_data(word: str, *, is_wanted: bool) -> bool:
    """As opposed to a text that happens to name a folder."""
    if is_wanted or len(word) > 255 or not word.strip() or "\0" in word:
        return is_wanted
    path = Path(word)
    return (path.is_file() and format_of(path) in TABLE_SUFFIXES) or (
        path.is_dir() and any(file.suffix.lower() in IMAGE_SUFFIXES for file in itertools.islice(files_in(path), 100))
    )


@torch.no_grad()
def predict(
    name: str,
    inputs: Sequence[str],
    *,
    pairs: Sequence[str] | None = None,
    samples: int | None = None,
    mean: str = "arithmetic",
    batch_size: int = BATCH_SIZE,
) -> Iterator[dict[str, Any]]:
    """The task's prediction for each input; with `samples`, by Monte Carlo, with uncertainties."""
    if not inputs:
        raise DropAutError("There is nothing to classify. Give texts or image files after the model.")
    if pairs is not None and len(pairs) != len(inputs):
        raise DropAutError(f"--text_pair has {len(pairs)} texts for {len(inputs)} inputs. Give one for each.")
    task, model, processor = load_with_sites(name)
    model.to(PartialState().device)
    for start in range(0, len(inputs), batch_size):
        columns = [column[start : start + batch_size] for column in (inputs, pairs) if column]
        rows = task.predict(model, processor, columns, samples, mean)
        yield from ({"input": text, **row} for text, row in zip(columns[0], rows, strict=True))


@torch.no_grad()
def predict_file(
    name: str, source: Source, reading: DataSettings, *, samples: int | None, mean: str, batch_size: int
) -> Iterator[dict[str, Any]]:
    task, model, processor = load_with_sites(name)
    model.to(PartialState().device)
    is_image, trained_on = takes_images(model.config), read_results(Path(name)).get("run", {}).get("columns", ())
    if source.path.is_dir() and not is_image:
        raise DropAutError(f"{source.path} is a folder of images, and {name} reads texts. Give it a file of texts.")
    names = source.input_columns(reading, trained_on, is_image=is_image)
    for rows in in_batches(tqdm(source.rows(), "Predicting", source.count, unit="row"), batch_size):
        columns = [[source.image(row, name) if is_image else row.get(name) for row in rows] for name in names]
        try:
            predictions = list(task.predict(model, processor, columns, samples, mean))
        except DropAutError as error:
            raise DropAutError(f"{source.path}, rows {rows[0][ROW]} to {rows[-1][ROW]}: {error}") from None
        yield from (
            beside(row, prediction, list(source.types)) for row, prediction in zip(rows, predictions, strict=True)
        )
