"""SimpleNet (DropAut paper, section 4.1.2) and the residual network of the non-uniform scaling paper."""

from collections import OrderedDict
from itertools import pairwise
from typing import Any

import torch
from huggingface_hub.dataclasses import strict
from torch import Tensor, nn
from transformers import PreTrainedConfig

from .base import PaperModel

# (channels, kernel size) of each convolution. Max pooling lies between the stages.
_SIMPLENET_STAGES = (
    ((64, 3), (128, 3), (128, 3), (128, 3)),
    ((128, 3), (128, 3), (256, 3)),
    ((256, 3), (256, 3)),
    ((512, 3), (2048, 1), (256, 1)),
    ((256, 3),),
)


def _convolution(inputs: int, outputs: int, kernel: int = 3, stride: int = 1) -> nn.Sequential:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, padding=kernel // 2, bias=False)
    return nn.Sequential(OrderedDict(conv=conv, norm=nn.BatchNorm2d(outputs)))


@strict
class PaperSimpleNetConfig(PreTrainedConfig):
    model_type = "paper_simplenet"

    image_size: int = 28
    num_channels: int = 1
    dropout: float | int = 0.1


class _Stage(nn.Module):
    def __init__(self, channels: int, shapes: tuple[tuple[int, int], ...]) -> None:
        super().__init__()
        pairs = pairwise([(channels, 0), *shapes])
        self.layers = nn.ModuleList(_convolution(inputs, *shape) for (inputs, _), shape in pairs)

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = layer(x).relu()
        return x


class PaperSimpleNet(PaperModel):
    """Thirteen convolutions, with dropout after each of the five poolings."""

    config_class = PaperSimpleNetConfig

    def __init__(self, config: PaperSimpleNetConfig) -> None:
        super().__init__(config)
        self.first = _Stage(config.num_channels, _SIMPLENET_STAGES[0])
        self.blocks = nn.Sequential()
        for before, shapes in pairwise(_SIMPLENET_STAGES):
            stage = _Stage(before[-1][0], shapes)
            layers = OrderedDict(pool=nn.MaxPool2d(2), dropout=nn.Dropout(config.dropout), stage=stage)
            self.blocks.append(nn.Sequential(layers))
        self.dropout = nn.Dropout(config.dropout)
        self.classifier = nn.Linear(_SIMPLENET_STAGES[-1][-1][0], config.num_labels)
        self.post_init()

    def forward(self, pixel_values: Tensor, labels: Tensor | None = None) -> Any:
        features = self.blocks(self.first(self._pixels(pixel_values))).amax((2, 3))
        return self._output(self.classifier(self.dropout(features)), labels)


@strict
class PaperResNetConfig(PreTrainedConfig):
    """The paper does not give its network's sizes in its text. These are our choice."""

    model_type = "paper_resnet"

    image_size: int = 32
    num_channels: int = 3
    stem_size: int = 16
    hidden_sizes: list[int] | tuple[int, ...] = (32, 64, 128)
    dropout: float | int = 0.5


class _ResidualBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.first = _convolution(inputs, outputs, stride=2)
        self.second = _convolution(outputs, outputs)

    def forward(self, x: Tensor) -> Tensor:
        x = self.first(x).relu()
        return (x + self.second(x)).relu()


class PaperResNet(PaperModel):
    """A stem, residual blocks that each halve the image, global average pooling, dropout and a classifier."""

    config_class = PaperResNetConfig

    def __init__(self, config: PaperResNetConfig) -> None:
        super().__init__(config)
        widths = [config.stem_size, *config.hidden_sizes]
        self.stem = _convolution(config.num_channels, config.stem_size)
        self.blocks = nn.Sequential(*(_ResidualBlock(*pair) for pair in pairwise(widths)))
        self.dropout = nn.Dropout(config.dropout)
        self.classifier = nn.Linear(widths[-1], config.num_labels)
        self.post_init()

    def forward(self, pixel_values: Tensor, labels: Tensor | None = None) -> Any:
        stem = self.stem(self._pixels(pixel_values)).contiguous(memory_format=torch.channels_last)  # twice as fast
        features = self.blocks(stem.relu()).mean((2, 3))
        return self._output(self.classifier(self.dropout(features)), labels)
