"""Which models and batches can skip tokens."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel

from ..errors import DropAutError
from ..layers.config import checked_skip_tokens
from ..sites.encoders import ATTENTIONS, Encoder, class_name, encoders_in
from .plan import IMAGES, TEXT, Plan, Recipe

_HEADS = ("ForSequenceClassification", "ForImageClassification", "ForImageClassificationWithTeacher")
_PACKING_ARGUMENTS = ("cu_seq_lens_q", "cu_seqlens", "seq_idx")


def why_not(model: nn.Module) -> str | None:
    """Why the model cannot skip tokens, as a phrase for a user. None if it can."""
    encoders = encoders_in(model)
    if len(encoders) != 1:
        return (
            f"{type(_outermost(model)).__name__} does not hold exactly one of the encoders that were checked: "
            "BERT, RoBERTa, XLM-RoBERTa, DistilBERT, ModernBERT, ViT, DeiT, DINOv2 or timm's VisionTransformer"
        )
    encoder = encoders[0]
    if len(encoder.blocks) < 2:
        return "tokens are skipped between blocks, and it has only one"
    return _why_not_timm(encoder) if encoder.is_timm else _why_not_transformers(model, encoder)


def why_not_call(encoder: Encoder, arguments: Mapping[str, Any]) -> str | None:
    """The same for one call of the backbone. Only a call that gives its own positions makes this wait for a device."""
    if encoder.attention not in ATTENTIONS:
        return f"its attention is {encoder.attention!r}. Load it with attn_implementation='sdpa'"
    if arguments.get("is_causal"):
        return "its attention is causal, and a decoder needs an output for each token"
    if _is_packed(arguments):
        return "its rows are packed, several examples to a row. Pad them instead"
    return None


def refuse(reason: str | None) -> None:
    if reason is not None:
        raise DropAutError(f"This model cannot skip tokens: {reason}.")


def plan_for(model: nn.Module, skip_tokens: bool | float) -> Plan:
    """The model's plan, or an error that says why it can have none."""
    checked_skip_tokens(skip_tokens)
    refuse(why_not(model))
    encoder = encoders_in(model)[0]
    return Plan.of(len(encoder.blocks), recipe_for(encoder), skip_tokens)


def recipe_for(encoder: Encoder) -> Recipe:
    recipe = TEXT if encoder.layout.reads_text else IMAGES
    return replace(recipe, floor=max(recipe.floor, 2 * encoder.prefix_tokens))


def _outermost(model: nn.Module) -> nn.Module:
    return next((module for module in model.modules() if isinstance(module, PreTrainedModel)), model)


def _why_not_timm(encoder: Encoder) -> str | None:
    if others := {class_name(block) for block in encoder.blocks} - {"timm.Block"}:
        return f"its blocks are of the class {min(others)}, and only timm.Block was checked"
    if not (encoder.backbone.global_pool and encoder.backbone.num_classes):
        return "it has no head that gives one answer for each image"
    return None


def _why_not_transformers(model: nn.Module, encoder: Encoder) -> str | None:
    config = encoder.backbone.config
    if getattr(config, "is_decoder", False) or getattr(config, "is_causal", False):
        return "it is a decoder, which needs an output for each token"
    library, _, name = class_name(_outermost(model)).partition(".")
    if library != "transformers" or not name.endswith(_HEADS):
        return (
            f"{name} is not a stock classifier or regressor of whole texts or images, "
            "and other heads may need an output for each token"
        )
    if getattr(config, "chunk_size_feed_forward", 0):
        return "chunk_size_feed_forward needs rows of a fixed length. Set it to 0"
    return why_not_call(encoder, {})


def _is_packed(arguments: Mapping[str, Any]) -> bool:
    if any(arguments.get(name) is not None for name in _PACKING_ARGUMENTS):
        return True
    positions, mask = arguments.get("position_ids"), arguments.get("attention_mask")
    if not isinstance(positions, Tensor):
        return False
    restarts = positions.diff(dim=-1) < 0
    if isinstance(mask, Tensor) and mask.ndim == 2:
        restarts = restarts & (mask[:, 1:] > 0) & (mask[:, :-1] > 0)
    return bool(restarts.any())
