"""Reading images, and serving them as batches through the model's own image processor."""

import io
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.compute as pc
import torch
from datasets import Dataset, Features, Value
from datasets.fingerprint import Hasher
from PIL import Image, ImageOps
from torch import Tensor
from torchvision.transforms import InterpolationMode, v2
from transformers import ViTImageProcessor

from hf_dropaut.errors import DropAutError

from .batching import Batch, batch_labels
from .cells import image_source, path_in
from .splits import Split

MAX_IMAGE_PIXELS = 50_000_000
_STORED_PIXELS = 96 * 96  # images up to this size are kept decoded, since opening them would cost more than the model
_STATISTICS_SAMPLE = 2000
_AUGMENTATION_GROUP = 8  # this many images of a shuffled batch share one draw, which is several times faster


def open_image(source: str | Path | bytes) -> Image.Image:
    """An upright RGB image, as `pipeline()` would read it."""
    name = "the image" if isinstance(source, bytes) else str(source)
    too_large = DropAutError(f"{name} is over the limit of {MAX_IMAGE_PIXELS:,} pixels. Scale it down.")
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            Image.open(io.BytesIO(source) if isinstance(source, bytes) else source) as image,
        ):
            if image.width * image.height > MAX_IMAGE_PIXELS:
                raise too_large
            if image.mode.startswith(("I", "F")):
                raise DropAutError(f"{name} has more than 8 bits a channel, which RGB would clip. Save it with 8.")
            return ImageOps.exif_transpose(image).convert("RGB")
    except Image.DecompressionBombError:
        raise too_large from None
    except (OSError, SyntaxError) as error:
        cause = "not an image format that Pillow reads" if isinstance(error, Image.UnidentifiedImageError) else error
        raise DropAutError(f"{name} is unreadable ({cause}). Replace or remove it.") from None


def decode_images(split: Split) -> Dataset:
    """Open every image once, so that a bad one stops the run before it starts."""
    rows, folder = split.inputs(), split.table.folder.absolute()
    (column,) = split.columns.inputs

    def decode(value: Any, position: int) -> dict[str, Any]:
        with split.blaming(position):
            image = open_image(source := image_source(value, folder))
        if image.width * image.height <= _STORED_PIXELS:
            return {"data": image.tobytes(), "width": image.width, "path": None}
        is_embedded = isinstance(source, bytes)
        return {"data": source if is_embedded else None, "width": 0, "path": None if is_embedded else str(source)}

    # Files can change under an unchanged table, so their times belong in the cache key.
    files = (path_in(folder, value) for batch in rows.iter(1000) for value in batch[column] if isinstance(value, str))
    times = hash(tuple(path.stat().st_mtime_ns for path in files if path.exists()))
    return rows.map(
        decode,
        input_columns=column,
        with_indices=True,
        remove_columns=rows.column_names,
        features=Features({"data": Value("binary"), "width": Value("int32"), "path": Value("string")}),
        writer_batch_size=100,
        new_fingerprint=Hasher.hash((rows._fingerprint, str(folder), times, _STORED_PIXELS)),
        desc="Reading images",
    ).with_format("arrow")


def _images_at(decoded: Dataset, indices: Sequence[int]) -> list[Image.Image]:
    return [
        Image.frombytes("RGB", (row["width"], len(row["data"]) // (3 * row["width"])), row["data"])
        if row["width"]
        else open_image(row["data"] or row["path"])
        for row in decoded[indices].to_pylist()
    ]


def fit_image_processor(split: Split, size: int, *, normalize: bool = True) -> ViTImageProcessor:
    """A processor for a model trained from scratch: resize, then normalise each channel by the training data's."""
    processor = ViTImageProcessor(size={"height": size, "width": size}, do_normalize=False)
    if not normalize:
        return processor
    examples = ImageExamples(split, processor)
    sample = np.random.default_rng(0).permutation(len(split))[:_STATISTICS_SAMPLE]
    moments = torch.zeros(2, 3, dtype=torch.float64)
    for indices in np.array_split(sample, -(-len(sample) // 32)):
        pixels = examples.batch(indices.tolist())["pixel_values"]
        moments += torch.stack([pixels, pixels.square()]).mean((3, 4), dtype=torch.float64).sum(1) / len(sample)
    mean, deviation = moments[0], (moments[1] - moments[0].square()).clamp_min(1e-4).sqrt()
    return ViTImageProcessor(
        size={"height": size, "width": size},
        image_mean=mean.round(decimals=4).tolist(),
        image_std=deviation.round(decimals=4).tolist(),
    )


def _augmentation(names: Sequence[str], size: tuple[int, int]) -> v2.Compose:
    """Applied after normalisation, where the fill value 0 is the mean colour."""
    smooth = InterpolationMode.BILINEAR
    steps = {
        "crop": v2.RandomResizedCrop(size, scale=(0.5, 1.0)),
        "shift": v2.RandomCrop(size, padding=max(1, size[0] // 10)),
        "flip": v2.RandomHorizontalFlip(),
        "rotate": v2.RandomRotation((-7.2, 7.2), smooth),  # the paper's 2% of a turn
        "zoom": v2.RandomAffine((0, 0), scale=(0.8, 1.2), interpolation=smooth),
        "erase": v2.RandomErasing(0.25),
    }
    return v2.Compose([step for name, step in steps.items() if name in names])


class ImageExamples:
    """The split's images. Evaluation batches are exactly what the processor makes of them."""

    lengths: np.ndarray | None = None

    def __init__(self, split: Split, processor: Any, augmentation: Sequence[str] = ()) -> None:
        self.labels, self.decoded, self.processor = split.labels, decode_images(split), processor
        self.class_count = split.class_count
        self.augmentation = [name for name in augmentation if name != "none"]
        self.is_grid = _is_grid(self.decoded, processor)

    def batch(self, indices: Sequence[int], augmentation_seed: int | None = None) -> Batch:
        if self.is_grid:
            pixels = _grid_pixels(self.decoded, self.processor, indices)
        else:
            pixels = self.processor(_images_at(self.decoded, indices), return_tensors="pt")["pixel_values"]
        if augmentation_seed is not None and self.augmentation:
            transform = _augmentation(self.augmentation, (pixels.size(-2), pixels.size(-1)))
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(augmentation_seed)
                pixels = torch.cat([transform(group) for group in pixels.split(_AUGMENTATION_GROUP)])
        return {"pixel_values": pixels, "labels": batch_labels(self.labels[indices], self.class_count)}


def _is_grid(decoded: Dataset, processor: Any) -> bool:
    """Whether every image already has the size that the processor would give it, as with CIFAR and MNIST."""
    if type(processor) is not ViTImageProcessor or processor.do_center_crop or processor.do_pad:
        return False
    height, width = processor.size.get("height"), processor.size.get("width")
    if not (height and width) or pc.unique(decoded.data["width"]).to_pylist() != [width]:
        return False
    return pc.unique(pc.binary_length(decoded.data["data"])).to_pylist() == [3 * height * width]


def _grid_pixels(decoded: Dataset, processor: Any, indices: Sequence[int]) -> Tensor:
    """The fast way to batch those: read straight from the memory-mapped cache, and rescaled a batch at a time."""
    column = decoded.data["data"]
    data = bytearray().join(column[index].as_buffer() for index in indices)
    p = processor
    images = torch.frombuffer(data, dtype=torch.uint8).view(len(indices), p.size["height"], p.size["width"], 3)
    images = images.permute(0, 3, 1, 2).contiguous()
    mean, deviation = (tuple(v) if isinstance(v, list) else v for v in (p.image_mean, p.image_std))
    return p.rescale_and_normalize(images, p.do_rescale, p.rescale_factor, p.do_normalize, mean, deviation)
