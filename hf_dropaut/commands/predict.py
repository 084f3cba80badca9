"""`hf-dropaut predict`."""

import json
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from accelerate import PartialState

from ..data.files import MAX_TEXT_CHARACTERS
from ..data.images import open_image
from ..data.processors import takes_images, token_limit
from ..errors import DropAutError
from ..tasks import load_trained
from .common import model_parser

BATCH_SIZE = 16


def main(argv: Sequence[str]) -> None:
    parser = model_parser("predict")
    parser.add_argument("inputs", nargs="*", help="texts or image files; by default, the lines of standard input")
    parser.add_argument("--text_pair", nargs="+", help="the second text of each pair")
    parser.add_argument("--samples", type=int, help="average this many Monte Carlo samples, and add uncertainties")
    parser.add_argument("--mean", default="arithmetic", choices=["arithmetic", "geometric"])
    args = parser.parse_intermixed_args(argv)
    inputs = args.inputs or ([] if sys.stdin.isatty() else [line.strip() for line in sys.stdin if line.strip()])
    for row in predict(args.model, inputs, pairs=args.text_pair, samples=args.samples, mean=args.mean):
        print(json.dumps(row))


@torch.no_grad()
def predict(
    name: str,
    inputs: Sequence[str],
    *,
    pairs: Sequence[str] | None = None,
    samples: int | None = None,
    mean: str = "arithmetic",
) -> Iterator[dict[str, Any]]:
    """The task's prediction for each input; with `samples`, by Monte Carlo, with uncertainties."""
    if not inputs:
        raise DropAutError("There is nothing to classify. Give texts or image files after the model.")
    if pairs is not None and len(pairs) != len(inputs):
        raise DropAutError(f"--text_pair has {len(pairs)} texts for {len(inputs)} inputs. Give one for each.")
    if max(map(len, [*inputs, *(pairs or ())])) > MAX_TEXT_CHARACTERS:
        raise DropAutError(f"A text is over the limit of {MAX_TEXT_CHARACTERS:,} characters. Shorten it.")
    task, model, processor = load_trained(name)
    model.to(PartialState().device)
    for start in range(0, len(inputs), BATCH_SIZE):
        chunk = slice(start, start + BATCH_SIZE)
        batch = _encode(model.config, processor, inputs[chunk], pairs and pairs[chunk])
        rows = task.predict(model, processor, batch, samples, mean)
        yield from ({"input": text, **row} for text, row in zip(inputs[chunk], rows, strict=True))


def _encode(config: Any, processor: Any, inputs: Sequence[str], pairs: Sequence[str] | None) -> Any:
    if takes_images(config):
        return processor(list(map(open_image, inputs)), return_tensors="pt")
    limit = token_limit(config, None) if processor.model_max_length > MAX_TEXT_CHARACTERS else None  # if it states none
    texts = [[text.strip() for text in column] for column in (inputs, pairs) if column]
    return processor(*texts, truncation=True, max_length=limit, padding=True, return_tensors="pt")
