"""The feed-forward network of the DropAut paper (section 4.1.1)."""

from collections import OrderedDict
from typing import Any

from huggingface_hub.dataclasses import strict
from torch import Tensor, nn
from transformers import PreTrainedConfig

from .base import PaperModel


@strict
class PaperMLPConfig(PreTrainedConfig):
    model_type = "paper_mlp"

    image_size: int = 28
    num_channels: int = 1
    hidden_size: int = 800
    num_hidden_layers: int = 2
    dropout: float | int = 0.5


class PaperMLP(PaperModel):
    """784-800-800-10 by default, with dropout after each ReLU."""

    config_class = PaperMLPConfig

    def __init__(self, config: PaperMLPConfig) -> None:
        super().__init__(config)
        width = config.hidden_size
        self.first = nn.Linear(config.num_channels * config.image_size**2, width)
        self.blocks = nn.Sequential()
        for _ in range(config.num_hidden_layers - 1):
            layers = OrderedDict(dropout=nn.Dropout(config.dropout), dense=nn.Linear(width, width), relu=nn.ReLU())
            self.blocks.append(nn.Sequential(layers))
        self.dropout = nn.Dropout(config.dropout)
        self.classifier = nn.Linear(width, config.num_labels)
        self.post_init()

    def forward(self, pixel_values: Tensor, labels: Tensor | None = None) -> Any:
        hidden = self.blocks(self.first(self._pixels(pixel_values).flatten(1)).relu())
        return self._output(self.classifier(self.dropout(hidden)), labels)
