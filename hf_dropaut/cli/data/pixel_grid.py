"""A fast way to batch small images that the processor only has to rescale, as with CIFAR and MNIST."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import pyarrow.compute as pc
import torch
from datasets import Dataset
from torch import Tensor
from transformers import ViTImageProcessor


class PixelGrid:
    """Decoded RGB images of one size, read straight from the memory-mapped cache and rescaled a batch at a time."""

    def __init__(self, decoded: Dataset, processor: Any) -> None:
        self.decoded, self.processor = decoded, processor
        self.chunks = decoded.data.column("data").chunks
        self.starts = np.cumsum([0, *map(len, self.chunks)])

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return type(self), (self.decoded, self.processor)  # a loader's workers map the cache, and do not copy it

    @classmethod
    def of(cls, decoded: Dataset, processor: Any) -> Self | None:
        """None unless every image already has the size that the processor would give it."""
        if type(processor) is not ViTImageProcessor or processor.do_center_crop or processor.do_pad:
            return None
        height, width = processor.size.get("height"), processor.size.get("width")
        if not (height and width) or pc.unique(decoded.data.column("width")).to_pylist() != [width]:
            return None
        sizes = pc.unique(pc.binary_length(decoded.data.column("data"))).to_pylist()
        return cls(decoded, processor) if sizes == [3 * height * width] else None

    def pixel_values(self, indices: Sequence[int]) -> Tensor:
        chunks = self.starts.searchsorted(indices, "right") - 1
        rows = zip(chunks.tolist(), (indices - self.starts[chunks]).tolist(), strict=True)
        data = bytearray().join(self.chunks[chunk][row].as_buffer() for chunk, row in rows)
        p = self.processor
        images = torch.frombuffer(data, dtype=torch.uint8).view(len(indices), p.size["height"], p.size["width"], 3)
        images = images.permute(0, 3, 1, 2).contiguous()
        mean, deviation = (tuple(v) if isinstance(v, list) else v for v in (p.image_mean, p.image_std))
        return p.rescale_and_normalize(images, p.do_rescale, p.rescale_factor, p.do_normalize, mean, deviation)
