"""`hf-dropaut predict`."""

import argparse
import itertools
import json
import sys
import warnings
from array import array
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from accelerate import PartialState
from tqdm.auto import tqdm

from hf_dropaut.errors import DropAutError, check_count
from hf_dropaut.inference.conformal import threshold_for
from hf_dropaut.progress import with_progress
from hf_dropaut.saved.checksum import file_hash
from hf_dropaut.saved.files import fetch
from hf_dropaut.saved.learned import LEARNED_FILE
from hf_dropaut.skipping import all_tokens, scorers_of

from ..data.cells import is_blank
from ..data.formats import TABLE_SUFFIXES
from ..data.image_folders import IMAGE_SUFFIXES, files_in
from ..data.prediction_source import Source
from ..data.predictions import as_json, beside, check_target, in_batches, write_rows
from ..data.processors import takes_images
from ..data.records import ROW, format_of
from ..ignored_flags import Job
from ..storage.folders import fetch_results, load_with_sites, require_same_weights
from ..tasks import regression
from .common import add_reading, model_parser, open_inputs, reading_of, refuse_ignored_flags

BATCH_SIZE = 16


def main(argv: Sequence[str]) -> None:
    args = _parse(argv)
    if args.input_file is None and len(args.inputs) == 1 and _is_data(args.inputs[0], is_wanted=bool(args.output_file)):
        args.input_file = Path(args.inputs.pop())
    if args.input_file is None:
        _print_for_inputs(args)
    else:
        _predict_for_file(args)


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = model_parser("predict")
    parser.add_argument(
        "inputs",
        nargs="*",
        help="texts or image files, or one data file or folder; by default, the lines of standard input",
    )
    parser.add_argument("--text_pair", nargs="+", help="the second text of each pair")
    parser.add_argument("--samples", type=int, help="add uncertainties from this many Monte Carlo dropout samples")
    parser.add_argument(
        "--mean", choices=["arithmetic", "geometric"], help="how the samples are averaged for predictive_entropy"
    )
    parser.add_argument(
        "--coverage", type=float, help="add prediction sets or intervals with this coverage, such as 0.9"
    )
    parser.add_argument("--all_tokens", action="store_true", help="let a model that skips tokens read them all")
    parser.add_argument("--max_new_tokens", type=int, help="the longest answer of a language model, in tokens")
    parser.add_argument("--input_file", type=Path, help="any file that train reads, or a folder of images")
    parser.add_argument("--output_file", type=Path, help="a .csv, .jsonl or .parquet file; by default, JSON is printed")
    parser.add_argument("--overwrite_output_file", action="store_true", help="replace earlier predictions")
    parser.add_argument("--batch_size", type=int, default=BATCH_SIZE)
    add_reading(parser)
    args = parser.parse_intermixed_args(argv)
    for name in ("batch_size", "samples", "max_new_tokens"):
        check_count(f"--{name}", getattr(args, name))
    if args.coverage is not None and not 0 < args.coverage < 1:
        raise DropAutError(f"--coverage {args.coverage:g}: use a share between 0 and 1, such as 0.9.")
    if args.all_tokens and args.coverage is not None:
        raise DropAutError("--coverage was calibrated while skipping tokens, so it cannot go with --all_tokens.")
    refuse_ignored_flags(Job(args))
    return args


def _is_data(word: str, *, is_wanted: bool) -> bool:
    """As opposed to a text that happens to name a folder."""
    if is_wanted or len(word) > 255 or not word.strip() or "\0" in word:
        return is_wanted
    path = Path(word)
    return (path.is_file() and format_of(path) in TABLE_SUFFIXES) or (
        path.is_dir() and any(file.suffix.lower() in IMAGE_SUFFIXES for file in itertools.islice(files_in(path), 100))
    )


class _Predictor:
    """A saved model, with what the flags ask of it."""

    def __init__(self, args: argparse.Namespace) -> None:
        self.task, self._model, self._processor = load_with_sites(args.model)
        self.config = self._model.config
        if self.task.has_classes and self.config.num_labels == 1:  # a reranker's score, or the like, and no class
            self.task = regression.TASK
        self.is_image = takes_images(self.config)
        self._results = fetch_results(args.model)
        self.trained_on: list[str] = self._results.get("run", {}).get("columns", [])
        self._samples = args.samples
        self._mean = args.mean or "arithmetic"
        self._reads_all_tokens = args.all_tokens
        scorers = scorers_of(self._model)
        self._skips = scorers is not None and scorers.skips
        refuse_ignored_flags(Job(args, self.task, self.is_image, skips_tokens=self._skips))
        self._threshold = None if args.coverage is None else self._threshold_for(args.model, args.coverage)
        self._gives_deviation = self.task is regression.TASK and args.samples is not None
        if self._gives_deviation and "validation_rmse" not in self._results:
            raise DropAutError(
                f"{args.model} has no validation error on record, which a standard deviation needs. "
                "Leave out --samples, or train it with hf-dropaut train."
            )
        if self._gives_deviation:
            require_same_weights(args.model, self._results, "--samples")
        self._model.to(PartialState().device)
        if args.max_new_tokens:
            self._model.generation_config.max_new_tokens = args.max_new_tokens

    def _threshold_for(self, name: str, coverage: float) -> float:
        if not self._results.get("conformal"):
            raise DropAutError(
                f"{name} has no scores of unseen rows, which --coverage needs. hf-dropaut train saves them, unless "
                "it is given --retrain_on_all. For a classifier, so does hf-dropaut scale."
            )
        require_same_weights(name, self._results, "--coverage")
        path = fetch(name, LEARNED_FILE)
        is_replaced = path and self._results.get("learned_checksum") not in (None, file_hash(path))
        if is_replaced or self._skips != ("test_all_tokens" in self._results):
            raise DropAutError(
                f"{name}: --coverage was calibrated with the run's own {LEARNED_FILE}, which is missing or has been "
                "replaced. Put it back, or leave out --coverage."
            )
        return threshold_for(self._results["conformal"]["thresholds"], coverage)

    @torch.no_grad()
    def __call__(self, columns: Sequence[Sequence[Any]]) -> list[dict[str, Any]]:
        with all_tokens(self._model) if self._reads_all_tokens else nullcontext():
            rows = list(self.task.predict(self._model, self._processor, columns, self._samples, self._mean))
        for row in rows:
            if self._gives_deviation:
                row["standard_deviation"] = regression.deviation_of(row["standard_deviation"], self._results)
            if self._threshold is not None:
                row |= self.task.covering(row, self._threshold)
        return rows


def _print_for_inputs(args: argparse.Namespace) -> None:
    if args.output_file:
        raise DropAutError("--output_file is for a whole file or folder. Name one with --input_file.")
    refuse_ignored_flags(Job(args, layouts=()))
    inputs = args.inputs or ([] if sys.stdin.isatty() else [line.strip() for line in sys.stdin if line.strip()])
    if not inputs:
        raise DropAutError("There is nothing to classify. Give texts or image files after the model.")
    pairs = args.text_pair
    if pairs is not None and len(pairs) != len(inputs):
        raise DropAutError(f"--text_pair has {len(pairs)} texts for {len(inputs)} inputs. Give one for each.")
    predict = _Predictor(args)
    if len(predict.trained_on) == 2 and not pairs and not predict.task.writes_text:
        raise DropAutError(f"{args.model} was trained on pairs of texts. Give the second of each with --text_pair.")
    _warn_of_empty_texts([number for number, text in enumerate(inputs, 1) if is_blank(text)], "input")
    starts = range(0, len(inputs), args.batch_size)
    for start in starts if sys.stdout.isatty() else with_progress(starts, "Predicting", len(starts), "batch"):
        columns = [column[start : start + args.batch_size] for column in (inputs, pairs) if column]
        for text, row in zip(columns[0], predict(columns), strict=True):
            print(json.dumps({"input": text, **row}))


def _predict_for_file(args: argparse.Namespace) -> None:
    if args.inputs or args.text_pair:
        raise DropAutError("Give either --input_file or texts, not both.")
    reading_of(args)
    if args.output_file:
        check_target(args.output_file, args.input_file, overwrite=args.overwrite_output_file)
    predict = _Predictor(args)
    trained_on = predict.trained_on
    if predict.task.writes_text and args.text_column:  # a prompt needs no second part
        trained_on = trained_on[:1]
    source, names = open_inputs(args, predict.config, trained_on)
    rows = _predicted_rows(predict, source, names, args.batch_size)
    if args.output_file:
        write_rows(args.output_file, rows, source.types)
        print(f"Saved {source.count:,} rows to {args.output_file}")
    else:
        sys.stdout.writelines(as_json(row) + "\n" for row in rows)


def _predicted_rows(
    predict: _Predictor, source: Source, names: Sequence[str], batch_size: int
) -> Iterator[dict[str, Any]]:
    def predictions_for(rows: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
        if predict.is_image:
            return predict(source.images(rows, names[0]))
        return predict(predict.task.inputs_of(predict.config, rows, names))

    needed = names[:1] if predict.task.writes_text else names  # a prompt's second part is optional
    empty = array("q")
    for rows in in_batches(tqdm(source.rows(), "Predicting", source.count, unit="row"), batch_size):
        empty.extend(row[ROW] for row in rows if any(is_blank(row.get(name)) for name in needed))
        for row, prediction in zip(rows, source.naming_bad_row(predictions_for, rows), strict=True):
            yield beside(row, prediction, list(source.types))
    _warn_of_empty_texts(empty, f"{source.path}, row")


def _warn_of_empty_texts(numbers: Sequence[int], place: str) -> None:
    if numbers:
        others = f", as are those of {len(numbers) - 1:,} more" if len(numbers) > 1 else ""
        warnings.warn(
            f"{place} {numbers[0]}: the text is empty{others}. A prediction for an empty text means nothing.",
            stacklevel=2,
        )
