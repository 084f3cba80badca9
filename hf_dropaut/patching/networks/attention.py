"""The DropAut paper's two Transformers: SL-ViT (section 4.2) and the IMDb encoder (section 4.3).

As with Keras's `key_dim`, each attention head is as wide as the model. The papers' parameter counts need that.
"""

from collections import OrderedDict
from typing import Any

import torch
from huggingface_hub.dataclasses import strict
from torch import Tensor, nn
from torch.nn.functional import pad, scaled_dot_product_attention, unfold
from transformers import PreTrainedConfig, initialization

from .base import PaperModel

_NORM_EPSILON = 1e-6


class _Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.query, self.key, self.value = (nn.Linear(width, heads * width) for _ in range(3))
        self.output = nn.Linear(heads * width, width)

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        # Each is (batch, heads, tokens, width).
        projections = (f(x).unflatten(-1, (self.heads, -1)).transpose(1, 2) for f in (self.query, self.key, self.value))
        query, key, value = projections
        return self.output(self.attend(query, key, value, mask).transpose(1, 2).flatten(2))

    def attend(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        return scaled_dot_product_attention(query, key, value, mask)


class _LocalityAttention(_Attention):
    """Attention with a learned temperature, in which no token attends to itself."""

    def __init__(self, width: int, heads: int, tokens: int, dropout: float) -> None:
        super().__init__(width, heads)
        self.tokens = tokens
        self.temperature = nn.Parameter(torch.empty(1))
        self.dropout = nn.Dropout(dropout)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        scores = query @ key.mT / self.temperature
        diagonal = torch.eye(self.tokens, dtype=torch.bool, device=scores.device)
        return self.dropout(scores.masked_fill(diagonal, -torch.inf).softmax(-1)) @ value


@strict
class PaperSLViTConfig(PreTrainedConfig):
    model_type = "paper_sl_vit"

    image_size: int = 72
    num_channels: int = 3
    patch_size: int = 8
    hidden_size: int = 192
    num_hidden_layers: int = 9
    num_attention_heads: int = 12
    intermediate_size: int = 384
    dropout: float | int = 0.1


class _SLViTBlock(nn.Module):
    def __init__(self, config: PaperSLViTConfig, tokens: int) -> None:
        super().__init__()
        width, inner = config.hidden_size, config.intermediate_size
        self.attention_norm, self.mlp_norm = (nn.LayerNorm(width, _NORM_EPSILON) for _ in range(2))
        self.attention = _LocalityAttention(width, config.num_attention_heads, tokens, config.dropout)
        self.mlp = nn.Sequential(
            OrderedDict(
                up=nn.Linear(width, inner),
                gelu=nn.GELU(),
                hidden_dropout=nn.Dropout(config.dropout),
                down=nn.Linear(inner, width),
                dropout=nn.Dropout(config.dropout),
            )
        )

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(self.attention_norm(x))
        return x + self.mlp(self.mlp_norm(x))


class PaperSLViT(PaperModel):
    """A ViT for small data sets, with shifted patch tokenisation and locality self-attention."""

    config_class = PaperSLViTConfig

    def __init__(self, config: PaperSLViTConfig) -> None:
        super().__init__(config)
        width, tokens = config.hidden_size, (config.image_size // config.patch_size) ** 2
        patch = 5 * config.num_channels * config.patch_size**2
        self.patch_norm = nn.LayerNorm(patch, _NORM_EPSILON)
        self.projection = nn.Linear(patch, width)
        self.positions = nn.Embedding(tokens, width)
        self.dropout = nn.Dropout(config.dropout)
        self.blocks = nn.Sequential(*(_SLViTBlock(config, tokens) for _ in range(config.num_hidden_layers)))
        self.norm = nn.LayerNorm(width, _NORM_EPSILON)
        self.classifier = nn.Linear(width, config.num_labels)
        self.post_init()

    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, _LocalityAttention):
            initialization.constant_(module.temperature, self.config.hidden_size**0.5)
        super()._init_weights(module)

    def forward(self, pixel_values: Tensor, labels: Tensor | None = None) -> Any:
        pixels, size = self._pixels(pixel_values), self.config.patch_size
        half = size // 2
        diagonals = [pad(pixels, (x, -x, y, -y)) for x in (-half, half) for y in (-half, half)]
        patches = unfold(torch.cat([pixels, *diagonals], 1), size, stride=size).mT  # (batch, tokens, patch)
        tokens = self.dropout(self.projection(self.patch_norm(patches)) + self.positions.weight)
        return self._output(self.classifier(self.norm(self.blocks(tokens)).mean(1)), labels)


@strict
class PaperEncoderConfig(PreTrainedConfig):
    model_type = "paper_encoder"

    vocab_size: int = 30_000
    max_position_embeddings: int = 512
    hidden_size: int = 256
    num_hidden_layers: int = 6
    num_attention_heads: int = 8
    intermediate_size: int = 512
    dropout: float | int = 0.1
    pad_token_id: int | None = 0


class _EncoderBlock(nn.Module):
    def __init__(self, config: PaperEncoderConfig) -> None:
        super().__init__()
        width, inner = config.hidden_size, config.intermediate_size
        self.attention = _Attention(width, config.num_attention_heads)
        self.mlp = nn.Sequential(OrderedDict(up=nn.Linear(width, inner), relu=nn.ReLU(), down=nn.Linear(inner, width)))
        self.attention_dropout, self.mlp_dropout = (nn.Dropout(config.dropout) for _ in range(2))
        self.attention_norm, self.mlp_norm = (nn.LayerNorm(width, _NORM_EPSILON) for _ in range(2))

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        x = self.attention_norm(x + self.attention_dropout(self.attention(x, mask)))
        return self.mlp_norm(x + self.mlp_dropout(self.mlp(x)))


class PaperEncoder(PaperModel):
    """A post-norm text encoder with mean pooling. For two classes its head has one unit z, given as logits (0, z)."""

    config_class = PaperEncoderConfig
    main_input_name = "input_ids"

    def __init__(self, config: PaperEncoderConfig) -> None:
        super().__init__(config)
        self.words = nn.Embedding(config.vocab_size, config.hidden_size)
        self.positions = nn.Embedding(config.max_position_embeddings, config.hidden_size)
        self.dropout = nn.Dropout(config.dropout)
        self.blocks = nn.ModuleList(_EncoderBlock(config) for _ in range(config.num_hidden_layers))
        self.classifier = nn.Linear(config.hidden_size, 1 if config.num_labels == 2 else config.num_labels)
        self.post_init()

    def forward(self, input_ids: Tensor, attention_mask: Tensor | None = None, labels: Tensor | None = None) -> Any:
        real = (torch.ones_like(input_ids) if attention_mask is None else attention_mask).bool()
        x = self.dropout(self.words(input_ids) + self.positions.weight[: input_ids.shape[1]])
        for block in self.blocks:
            x = block(x, real[:, None, None])
        logits = self.classifier((x * real[..., None]).sum(1) / real.sum(1, keepdim=True))
        return self._output(pad(logits, (1, 0)) if self.config.num_labels == 2 else logits, labels)
