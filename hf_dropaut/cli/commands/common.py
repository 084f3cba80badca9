"""What the commands share."""

import argparse
from collections.abc import Sequence
from typing import Any

from torch.utils.data import DataLoader

from hf_dropaut.cli import COMMANDS, OneLineParser
from hf_dropaut.errors import DropAutError

from ..data.prediction_source import Source
from ..data.processors import takes_images
from ..data.settings import DataSettings
from ..ignored_flags import Job, refuse_ignored
from ..storage.folders import fetch_results

_READING = ("text_column", "text_pair_column", "image_column", "file_encoding", "header", "sheet", "txt_format")


def model_parser(command: str, model: str = "a saved model, such as the --output_dir of a run") -> OneLineParser:
    parser = OneLineParser(prog=f"hf-dropaut {command}", description=COMMANDS[command])
    parser.add_argument("model", help=model)
    return parser


def add_licence(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--license", help="for the model card, such as apache-2.0; by default, the model's")


def add_reading(parser: argparse.ArgumentParser) -> None:
    for name in _READING:
        parser.add_argument(f"--{name}", help="as for train")


def refuse_ignored_flags(job: Job) -> None:
    refuse_ignored(job, [name for name, value in vars(job.flags).items() if value])


def reading_of(args: argparse.Namespace) -> DataSettings:
    """How to read `args.input_file`, which is checked before any model is loaded."""
    given = {name: getattr(args, name) for name in _READING if getattr(args, name) is not None}
    reading = DataSettings(train_file=str(args.input_file), **given)
    reading.check()
    if not args.input_file.exists():
        raise DropAutError(f"{args.input_file} does not exist. Check the path.")
    return reading


def open_inputs(args: argparse.Namespace, config: Any, trained_on: Sequence[str]) -> tuple[Source, list[str]]:
    """`args.input_file`, and those of its columns that the model gets."""
    is_image = takes_images(config)
    if args.input_file.is_dir() and not is_image:
        raise DropAutError(f"{args.input_file} is a folder, and {args.model} reads texts. Give it a file of texts.")
    reading = reading_of(args)
    source = Source(args.input_file, reading, trained_on)
    refuse_ignored_flags(Job(args, is_image=is_image, layouts=[source.layout]))
    return source, source.input_columns(reading, trained_on, is_image=is_image)


def sample_inputs(args: argparse.Namespace, config: Any, processor: Any) -> tuple[DataLoader[Any], list[str]]:
    """Batches from all over `args.input_file`, and the columns that they are made of."""
    source, names = open_inputs(args, config, fetch_results(args.model).get("run", {}).get("columns", []))
    print(f"Reading {' and '.join(map(repr, names))} from {source.count:,} rows of {source.path}", flush=True)
    return source.sample_batches(names, config, processor), names
