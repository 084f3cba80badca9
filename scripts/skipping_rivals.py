"""Other ways to choose the tokens of a model that skips. Each replaces its networks' scores, and nothing else."""

from typing import Any

import torch
from torch import Tensor, nn

from hf_dropaut.patching.patch import add_skipping
from hf_dropaut.sites.encoders import encoders_in


def choose_at_random(model: Any, share: bool | float) -> None:
    add_skipping(model, share).register_forward_hook(lambda networks, args, scores: torch.rand_like(scores))


def choose_the_most_attended(model: Any, share: bool | float) -> None:
    """By the first token's attention in the block before, averaged over its heads (as EViT does, Liang et al. 2022)."""
    encoder = encoders_in(model)[0]
    latest: dict[str, Tensor] = {}
    block: Any
    for block in encoder.blocks:
        layers = {"qkv": block.attn.qkv} if encoder.is_timm else dict(block.attention.self.named_children())
        for name, layer in layers.items():
            layer.register_forward_hook(lambda layer, args, output, name=name: latest.__setitem__(name, output))
    heads = block.attn.num_heads if encoder.is_timm else model.config.num_attention_heads

    def attention(networks: nn.Module, args: Any, scores: Tensor) -> Tensor:
        pair = latest["qkv"].chunk(3, -1)[:2] if encoder.is_timm else (latest["query"], latest["key"])
        queries, keys = (part.float().unflatten(-1, (heads, -1)) for part in pair)
        products = torch.einsum("bhd,bthd->bht", queries[:, 0], keys) / keys.shape[-1] ** 0.5
        return products.float().log_softmax(-1).logsumexp(1)

    add_skipping(model, share).register_forward_hook(attention)
