"""Which models and batches can skip tokens."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..errors import DropAutError
from ..layers.config import checked_skip_tokens
from .config import IMAGES, TEXT, SkipConfig, SkipDefaults
from .families import Family, Inputs, backbones_in, class_name, classifier_in, family_of

_ATTENTIONS = ("sdpa", "eager")
_HEADS = ("ForSequenceClassification", "ForImageClassification", "ForImageClassificationWithTeacher")
_PACKING_ARGUMENTS = ("cu_seq_lens_q", "cu_seqlens", "seq_idx")
_PACKED = "its rows are packed, several examples to a row. Pad them instead"
_UNCHECKED = "compiled code cannot tell whether its rows are packed. Pass an attention_mask of shape (rows, tokens)"


def refuse(reason: str | None) -> None:
    if reason is not None:
        raise DropAutError(f"This model cannot skip tokens: {reason}.")


def config_for(model: nn.Module, skip_tokens: bool | float) -> SkipConfig:
    """The model's config, or an error that says why it can have none."""
    checked_skip_tokens(skip_tokens)
    refuse(why_not(model))
    (backbone,) = backbones_in(model)
    refuse(why_not_attention(backbone))
    return SkipConfig.of(len(family_of(backbone).blocks_of(backbone)), defaults_for(backbone), skip_tokens)


def defaults_for(backbone: nn.Module) -> SkipDefaults:
    family = family_of(backbone)
    defaults = TEXT if family.reads_text else IMAGES
    return replace(defaults, floor=max(defaults.floor, 2 * family.prefix_of(backbone)))


def why_not(model: nn.Module) -> str | None:
    """Why a model of this kind cannot skip tokens, as a phrase for a user. None if it can."""
    backbones = backbones_in(model)
    library, _, name = class_name(classifier_in(model)).partition(".")
    if len(backbones) != 1:
        return (
            f"{name} does not hold exactly one of the encoders that were checked: "
            "BERT, RoBERTa, XLM-RoBERTa, DistilBERT, ModernBERT, ViT, DeiT, DINOv2 or timm's VisionTransformer"
        )
    (backbone,) = backbones
    family = family_of(backbone)
    if len(family.blocks_of(backbone)) < 2:
        return "tokens are skipped between blocks, and it has only one"
    if family.is_timm:
        has_head = backbone.global_pool and backbone.num_classes
        return _why_not_blocks(backbone) if has_head else "it has no head that gives one answer for each image"
    if getattr(backbone.config, "is_decoder", False) or getattr(backbone.config, "is_causal", False):
        return "it is a decoder, which needs an output for each token"
    if library != "transformers" or not name.endswith(_HEADS):
        return (
            f"{name} is not a stock classifier or regressor of whole texts or images, "
            "and other heads may need an output for each token"
        )
    if getattr(backbone.config, "chunk_size_feed_forward", 0):
        return "chunk_size_feed_forward needs rows of a fixed length. Set it to 0"
    return None


def why_not_attention(backbone: Any) -> str | None:
    """The same for a backbone whose attention may not take an additive mask."""
    kind = backbone.config._attn_implementation if isinstance(backbone, PreTrainedModel) else "sdpa"
    return None if kind in _ATTENTIONS else f"its attention is {kind!r}. Load it with attn_implementation='sdpa'"


def can_loop(backbone: Any) -> bool:
    """Whether the loop can run this module's blocks, whatever its head."""
    if backbones_in(backbone)[:1] != [backbone]:
        return False
    return not (_why_not_blocks(backbone) if family_of(backbone).is_timm else why_not_attention(backbone))


def _why_not_blocks(backbone: Any) -> str | None:
    others = {class_name(getattr(block, "original_module", block)) for block in backbone.blocks} - {"timm.Block"}
    return f"its blocks are of the class {min(others)}, and only timm.Block was checked" if others else None


def why_not_call(inputs: Inputs) -> str | None:
    """The same for one call of a backbone. Positions without a mask are read on the host, as Transformers does."""
    if torch.jit.is_tracing():
        return (
            "a trace would keep the sizes of its example. Use hf_dropaut.export_onnx, torch.export or "
            "torch.onnx.export(dynamo=True), or trace hf_dropaut.export_plain(model), which reads all tokens"
        )
    if inputs.get("is_causal"):
        return "its attention is causal, and a decoder needs an output for each token"
    if any(inputs.get(name) is not None for name in ("cache", "past_key_values")):
        return "it attends to cached keys, as under prefix tuning. Use LoRA or prompt tuning"
    if any(inputs.get(name) is not None for name in _PACKING_ARGUMENTS):
        return _PACKED
    if inputs.get("position_ids") is None or inputs.get("attention_mask") is not None:
        return None
    if torch.compiler.is_compiling():
        return _UNCHECKED
    return _PACKED if (inputs["position_ids"].diff(dim=-1) != 1).any() else None


def real_tokens(inputs: Inputs, x: Tensor, family: Family) -> Tensor | None:
    """(batch, tokens): which tokens are not padding. A mask of tokens by tokens is checked, which waits for it."""
    mask = inputs.get("attn_mask" if family.is_timm else "attention_mask")
    if mask is None:
        return None
    if not isinstance(mask, Tensor):
        refuse("its attention_mask is not a tensor. Pass one of shape (rows, tokens)")
    if mask.ndim == 2 and not family.is_timm:
        return mask.to(x.device, torch.bool)
    mask = mask.to(x.device)[(None,) * (4 - mask.ndim)]
    is_seen = mask > -1e3 if mask.is_floating_point() else mask.bool()
    if mask.shape[1:3] != (1, 1):
        refuse(_UNCHECKED if torch.compiler.is_compiling() else None)
        refuse(None if (is_seen == is_seen[:, :1, :1]).all() else _PACKED)
    return is_seen[:, 0, 0].expand(x.shape[:2])
