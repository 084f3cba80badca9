"""A fast way to batch small images that the processor only has to rescale, as with CIFAR and MNIST."""

from collections.abc import Sequence
from typing import Any

import pyarrow.compute as pc
import torch
from datasets import Dataset
from torch import Tensor
from transformers import ViTImageProcessor


def is_grid(decoded: Dataset, processor: Any) -> bool:
    """Whether every image already has the size that the processor would give it."""
    if type(processor) is not ViTImageProcessor or processor.do_center_crop or processor.do_pad:
        return False
    height, width = processor.size.get("height"), processor.size.get("width")
    if not (height and width) or pc.unique(decoded.data["width"]).to_pylist() != [width]:
        return False
    return pc.unique(pc.binary_length(decoded.data["data"])).to_pylist() == [3 * height * width]


def grid_pixels(decoded: Dataset, processor: Any, indices: Sequence[int]) -> Tensor:
    """Read straight from the memory-mapped cache, and rescaled a batch at a time."""
    column = decoded.data["data"]
    data = bytearray().join(column[index].as_buffer() for index in indices)
    p = processor
    images = torch.frombuffer(data, dtype=torch.uint8).view(len(indices), p.size["height"], p.size["width"], 3)
    images = images.permute(0, 3, 1, 2).contiguous()
    mean, deviation = (tuple(v) if isinstance(v, list) else v for v in (p.image_mean, p.image_std))
    return p.rescale_and_normalize(images, p.do_rescale, p.rescale_factor, p.do_normalize, mean, deviation)
