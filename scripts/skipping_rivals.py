"""Other ways to choose the tokens of a model that skips. Each replaces its networks' scores."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from hf_dropaut.patching.patch import add_skipping
from hf_dropaut.sites.encoders import encoders_in
from hf_dropaut.sites.shortening import block_inputs
from hf_dropaut.skipping.skipper import skipper_of
from hf_dropaut.skipping.trial import Outcome, Trial


def choose_at_random(model: Any, share: bool | float) -> None:
    add_skipping(model, share).register_forward_hook(lambda networks, args, scores: torch.rand_like(scores))


def choose_the_most_attended(model: Any, share: bool | float) -> None:
    """By the first token's attention in the block before, averaged over its heads (as EViT does, Liang et al. 2022)."""
    encoder = encoders_in(model)[0]
    latest: dict[str, Any] = {}

    def note_mask(block: nn.Module, args: Any, kwargs: Any) -> None:
        latest["mask"] = block_inputs(args, kwargs, encoder.mask_name)[1]

    block: Any
    for block in encoder.blocks:
        block.register_forward_pre_hook(note_mask, with_kwargs=True)
        layers = {"qkv": block.attn.qkv} if encoder.is_timm else dict(block.attention.self.named_children())
        for name, layer in layers.items():
            layer.register_forward_hook(lambda layer, args, output, name=name: latest.__setitem__(name, output))
    heads = block.attn.num_heads if encoder.is_timm else model.config.num_attention_heads

    def attention(networks: nn.Module, args: Any, scores: Tensor) -> Tensor:
        pair = latest["qkv"].chunk(3, -1)[:2] if encoder.is_timm else (latest["query"], latest["key"])
        queries, keys = (part.float().unflatten(-1, (heads, -1)) for part in pair)
        products = torch.einsum("bhd,bthd->bht", queries[:, 0], keys) / keys.shape[-1] ** 0.5
        if (mask := latest["mask"]) is not None:  # of the padding, and the sizes of joined tokens
            products = products + (mask if mask.is_floating_point() else mask.log())[:, :, 0].clamp(min=-1e4)
        return products.float().log_softmax(-1).logsumexp(1)

    add_skipping(model, share).register_forward_hook(attention)


def use_the_best_way(model: Any, batches: Sequence[Any]) -> Outcome:
    """`fit_skipping` chooses the way of joining that suits its own networks. This chooses again for the rival."""
    skipper = skipper_of(model.eval())
    assert skipper is not None
    trial = Trial(model, skipper, batches, lambda batch: (model(**batch).logits, None))
    best = trial.best_of([replace(skipper.networks.setting, way=way) for way in skipper.networks.plan.ways])
    skipper.networks.use(best.setting)
    return best
