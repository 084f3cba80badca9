"""A picture of the words or patches of one example that each block computed."""

import math
import unicodedata
from collections.abc import Sequence
from os import PathLike
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from ..batches import held_out_pass, run, unwrap
from ..errors import DropAutError
from .attach import scorers_of, using
from .families import backbones_in, family_of
from .slots import Slots

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_COLUMNS = 100  # characters in a line
_CELL = (0.0835, 0.24)  # inches for one character of the monospaced font at 10 points, and for a line
_PLAIN_TEXT: Any = {"parse_math": False, "usetex": False, "family": "monospace", "size": 10, "va": "center"}
_FADED = 0.12  # what is left of a skipped patch


def plot_kept_tokens(model: nn.Module, example: Any, processor: Any, path: str | PathLike[str]) -> Tensor:
    """Draw which words or patches of an example each block kept, into an image file.

    Args:
        model: A model that skips tokens.
        example: A text, a pair of texts, or an image.
        processor: The model's tokenizer or image processor, or timm's transform.
        path: The file to write. Its suffix gives the format.

    Returns:
        (blocks, tokens): whether each block computed each token.
    """
    model = unwrap(model)
    scorers = scorers_of(model)
    if scorers is None:
        raise DropAutError("This model has no token scorers. Call hf_dropaut.fit_skipping on it first.")
    backbone = backbones_in(model)[0]
    family = family_of(backbone)
    texts = example if isinstance(example, tuple | list) and len(example) == 2 else [example]
    if all(isinstance(text, str) for text in texts) != family.reads_text:
        wanted = "text or pair of texts" if family.reads_text else "image"
        raise DropAutError(f"This model reads one {wanted}, but the example is a {type(example).__name__}.")
    batch = _text_batch(texts, processor, backbone) if family.reads_text else _image_batch(example, processor)
    passes: list[list[Slots]] = []
    with held_out_pass(model), using(model, scorers.rates, passes):
        run(model, batch)
    is_kept = torch.stack([_is_computed(slots) for slots in passes[0]]).cpu()
    if family.reads_text:
        figure = _draw_words(_pieces(processor, batch["input_ids"][0].tolist()), is_kept)
    else:
        figure = _draw_patches(batch[0], is_kept[:, family.prefix_of(backbone) :])
    figure.savefig(path, dpi=120, bbox_inches="tight")
    return is_kept


def _text_batch(texts: Sequence[str], tokenizer: Any, backbone: Any) -> Any:
    spare = getattr(backbone.embeddings, "padding_idx", -1) + 1  # RoBERTa's positions start after the padding's
    limit = min(tokenizer.model_max_length, backbone.config.max_position_embeddings - spare)
    return tokenizer(*texts, truncation=True, max_length=limit, return_tensors="pt")


def _image_batch(image: Any, processor: Any) -> Any:
    if hasattr(processor, "preprocess"):
        return processor(image, return_tensors="pt")["pixel_values"]
    return processor(image)[None]


def _is_computed(slots: Slots) -> Tensor:
    is_used = slots.sizes[0] > 0
    return is_used.new_zeros(slots.tokens).scatter(0, slots.positions[0], is_used)


def _pieces(tokenizer: Any, ids: Sequence[int]) -> list[str]:
    """Each token as text, with a space before it if it begins a word."""
    tokens = tokenizer.convert_ids_to_tokens(ids)
    start = tokenizer.convert_tokens_to_string(tokens[:1])
    pieces = [tokenizer.convert_tokens_to_string([tokens[0], token]).removeprefix(start) for token in tokens[1:]]
    return ["".join(letter if letter.isprintable() else " " for letter in piece) for piece in (start, *pieces)]


def _draw_words(pieces: Sequence[str], is_kept: Tensor) -> "Figure":
    from matplotlib import colormaps
    from matplotlib.cm import ScalarMappable
    from matplotlib.colors import BoundaryNorm
    from matplotlib.figure import Figure
    from matplotlib.patches import Rectangle

    depth = len(is_kept)
    shades = ScalarMappable(BoundaryNorm([block + 0.5 for block in range(depth + 1)], 256), colormaps["Blues"])
    places = _places(pieces)
    lines = places[-1][0] + 1
    figure = Figure(figsize=(_COLUMNS * _CELL[0], lines * _CELL[1]))
    axes = figure.add_axes((0, 0, 1, 1), xlim=(0, _COLUMNS), ylim=(lines, 0))
    axes.set_axis_off()
    for piece, (line, column), blocks in zip(pieces, places, is_kept.sum(0).tolist(), strict=True):
        word = piece.strip()
        axes.add_patch(Rectangle((column, line + 0.08), _width(word), 0.84, color=shades.to_rgba(blocks), linewidth=0))
        axes.text(column, line + 0.52, word, color="white" if blocks > 0.6 * depth else "0.25", **_PLAIN_TEXT)
    bar = figure.add_axes((0.3, -1 / lines, 0.4, 0.5 / lines))
    ticks = range(1, depth + 1, math.ceil(depth / 12))
    figure.colorbar(shades, bar, orientation="horizontal", ticks=ticks, label="blocks that computed the token")
    return figure


def _places(pieces: Sequence[str]) -> list[tuple[int, int]]:
    """The line and the column of each piece."""
    places = []
    line = column = 0
    for piece in pieces:
        column += piece.startswith(" ")
        width = _width(piece.strip())
        if column + width > _COLUMNS:
            line += 1
            column = 0
        places.append((line, column))
        column += width
    return places


def _width(text: str) -> int:
    return sum(2 if unicodedata.east_asian_width(letter) in "WF" else 1 for letter in text)


def _draw_patches(pixels: Tensor, is_kept: Tensor) -> "Figure":
    """One panel for each run of blocks that computed the same patches."""
    from matplotlib.figure import Figure

    image = pixels.float().permute(1, 2, 0)
    image = ((image - image.min()) / (image.max() - image.min()).clamp(min=1e-6)).expand(-1, -1, 3)
    height, width = image.shape[:2]
    grid_rows = round(math.sqrt(is_kept.shape[1] * height / width))
    stages, spans = is_kept.unique_consecutive(dim=0, return_counts=True)
    figure = Figure(figsize=(2 * len(stages), 2.4), layout="constrained")
    panels = figure.subplots(1, len(stages), squeeze=False)[0]
    for axes, stage, span, last in zip(panels, stages, spans.tolist(), spans.cumsum(0).tolist(), strict=True):
        shown = nn.functional.interpolate(stage.float().view(1, 1, grid_rows, -1), (height, width))[0, 0, ..., None]
        axes.imshow((1 - (1 - image) * shown.clamp(min=_FADED)).numpy())
        blocks = f"block {last}" if span == 1 else f"blocks {last - span + 1} to {last}"
        axes.set_title(f"{blocks}\n{int(stage.sum())} patches", size=10)
        axes.set_axis_off()
    return figure
