"""Other ways to choose the tokens of a model that skips. Each replaces its token scorers' scores."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hf_dropaut.patching.patch import add_skipping
from hf_dropaut.skipping.families import backbones_in, family_of
from hf_dropaut.skipping.fit import read_logits
from hf_dropaut.skipping.trial import Trial


def choose_at_random(model: Any, share: bool | float) -> None:
    add_skipping(model, share).register_forward_hook(lambda scorers, args, scores: torch.rand_like(scores))


def choose_the_most_attended(model: Any, share: bool | float) -> None:
    """By the first token's attention in the block before, averaged over its heads (as EViT does, Liang et al. 2022)."""
    (backbone,) = backbones_in(model)
    family = family_of(backbone)
    latest: dict[str, Any] = {}

    def note_mask(block: nn.Module, args: Any, kwargs: Any) -> None:
        latest["mask"] = args[1] if len(args) > 1 else None

    block: Any
    for block in family.blocks_of(backbone):
        block.register_forward_pre_hook(note_mask, with_kwargs=True)
        layers = {"qkv": block.attn.qkv} if family.is_timm else dict(block.attention.self.named_children())
        for name, layer in layers.items():
            layer.register_forward_hook(lambda layer, args, output, name=name: latest.__setitem__(name, output))
    heads = block.attn.num_heads if family.is_timm else model.config.num_attention_heads

    def attention(scorers: nn.Module, args: Any, scores: Tensor) -> Tensor:
        pair = latest["qkv"].chunk(3, -1)[:2] if family.is_timm else (latest["query"], latest["key"])
        queries, keys = (part.float().unflatten(-1, (heads, -1)) for part in pair)
        products = torch.einsum("bhd,bthd->bht", queries[:, 0], keys) / keys.shape[-1] ** 0.5
        if (mask := latest["mask"]) is not None:  # of the padding, and the sizes of joined tokens
            products = products + mask[:, :, 0]
        return products.float().log_softmax(-1).logsumexp(1)

    add_skipping(model, share).register_forward_hook(attention)


def use_the_best_way(model: Any, batches: Sequence[Any]) -> tuple[str, float]:
    """`fit_skipping` chooses a merge method for its own scorers. This gives the rival's, and its agreement."""
    scorers = add_skipping(model.eval(), True)
    trial = Trial(model, batches, partial(read_logits, model))
    rivals = [replace(scorers.rates, merge_method=method) for method in scorers.skip_config.merge_methods]
    rates, judgement = min(((rates, trial.judge(rates)) for rates in rivals), key=lambda pair: pair[1].change)
    scorers.use(rates)
    return rates.merge_method, judgement.agreement
