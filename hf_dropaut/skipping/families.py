"""The encoders whose blocks can be given fewer tokens: how each embeds, calls a block, and finishes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_outputs import (
    BaseModelOutput,
    BaseModelOutputWithPooling,
    BaseModelOutputWithPoolingAndCrossAttentions,
)

from .slots import Slots

Inputs = Mapping[str, Any]  # the arguments of one call of a backbone, by name
BlockCall = Callable[[Any, Tensor], Tensor]

_TEXT_INPUTS = ("input_ids", "inputs_embeds", "position_ids", "token_type_ids")


def _embed_text(names: tuple[str, ...], backbone: Any, inputs: Inputs) -> Tensor:
    return backbone.embeddings(**{name: inputs.get(name) for name in names})


def _embed_image(names: tuple[str, ...], backbone: Any, inputs: Inputs) -> Tensor:
    pixels = inputs["pixel_values"].to(backbone.embeddings.patch_embeddings.projection.weight.dtype)
    return backbone.embeddings(pixels, **{name: inputs.get(name) for name in names})


def _embed_timm(backbone: Any, inputs: Inputs) -> Tensor:
    """timm has no public way to add its positions and prefix tokens."""
    return backbone.norm_pre(backbone.patch_drop(backbone._pos_embed(backbone.patch_embed(inputs["x"]))))


def _with_mask(backbone: Any, inputs: Inputs, x: Tensor, slots: Slots) -> BlockCall:
    mask = slots.attention_mask(x.dtype)
    return lambda block, x: block(x, mask)


def _with_timm_checkpointing(backbone: Any, inputs: Inputs, x: Tensor, slots: Slots) -> BlockCall:
    from timm.models import checkpoint

    mask = slots.attention_mask(x.dtype)
    return lambda block, x: checkpoint(block, x, mask) if backbone.grad_checkpointing else block(x, mask)


def _with_windows(backbone: Any, inputs: Inputs, x: Tensor, slots: Slots) -> BlockCall:
    """ModernBERT's rotary tables and local windows go by where each token stood in the full row."""
    positions = slots.positions
    given = inputs.get("position_ids")
    numbers = positions if given is None else given.to(x.device).expand(x.shape[0], -1).gather(1, positions)
    tables = {kind: backbone.rotary_emb(x, numbers, kind) for kind in sorted(set(backbone.config.layer_types))}
    lowest = torch.finfo(x.dtype).min  # a window may hold only padding, and -inf would then give NaN
    everywhere = slots.log_sizes[:, None, None].to(x.dtype).clamp(min=lowest)
    is_near = (positions[:, None, :, None] - positions[:, None, None]).abs() <= backbone.config.sliding_window
    masks = {"full_attention": everywhere, "sliding_attention": torch.where(is_near, everywhere, lowest)}
    return lambda block, x: block(x, masks[block.attention_type], position_embeddings=tables[block.attention_type])


def _with_pooler(output: type, backbone: Any, x: Tensor) -> Any:
    return output(last_hidden_state=x, pooler_output=None if backbone.pooler is None else backbone.pooler(x))


@dataclass(frozen=True)
class Family:
    blocks: str  # their path in the backbone
    embed: Callable[[Any, Inputs], Tensor]
    # Gives the way to call a block on these slots. It runs once at each site, and not for each block.
    block_call: Callable[[Any, Inputs, Tensor, Slots], BlockCall] = _with_mask
    last_norm: str | None = None  # the path of a norm which follows the blocks
    # From the last hidden state to what the stock backbone returns.
    output: Callable[[Any, Tensor], Any] = lambda backbone, x: BaseModelOutput(last_hidden_state=x)
    reads_text: bool = False
    is_timm: bool = False
    prefix_tokens: int = 1  # how many tokens at the start the heads read by position
    recorder: str = ""  # the path of the module at which Transformers collects hidden states and attention maps

    def prefix_of(self, backbone: Any) -> int:
        return backbone.num_prefix_tokens if self.is_timm else self.prefix_tokens

    def width_of(self, backbone: Any) -> int:
        return backbone.embed_dim if self.is_timm else backbone.config.hidden_size

    def blocks_of(self, backbone: nn.Module) -> list[nn.Module]:
        blocks: Any = backbone.get_submodule(self.blocks)
        return list(blocks)


_BERT = Family(
    "encoder.layer",
    partial(_embed_text, _TEXT_INPUTS),
    output=partial(_with_pooler, BaseModelOutputWithPoolingAndCrossAttentions),
    reads_text=True,
)
_VIT = Family(
    "layers",
    partial(_embed_image, ("bool_masked_pos", "interpolate_pos_encoding")),
    last_norm="layernorm",
    output=partial(_with_pooler, BaseModelOutputWithPooling),
)
_TIMM = Family("blocks", _embed_timm, _with_timm_checkpointing, "norm", is_timm=True)

FAMILIES = {
    "transformers.BertModel": _BERT,
    "transformers.RobertaModel": _BERT,
    "transformers.XLMRobertaModel": _BERT,
    "transformers.DistilBertModel": Family(
        "transformer.layer", partial(_embed_text, _TEXT_INPUTS[:3]), reads_text=True
    ),
    "transformers.ModernBertModel": Family(
        "layers", partial(_embed_text, _TEXT_INPUTS[:2]), _with_windows, "final_norm", reads_text=True
    ),
    "transformers.ViTModel": _VIT,
    "transformers.DeiTModel": replace(_VIT, prefix_tokens=2),
    "transformers.Dinov2Model": Family(
        "encoder.layer",
        partial(_embed_image, ("bool_masked_pos",)),
        last_norm="layernorm",
        output=lambda backbone, x: BaseModelOutputWithPooling(last_hidden_state=x, pooler_output=x[:, 0]),
        recorder="encoder",
    ),
    "timm.VisionTransformer": _TIMM,
    "timm.VisionTransformerDistilled": _TIMM,
}


def class_name(module: nn.Module) -> str:
    """Such as "timm.Block". The classes that patching and FSDP put in place count as those that they stand for."""
    stand_ins = ("hf_dropaut.patching", "torch.distributed.fsdp")
    stock = next(cls for cls in type(module).__mro__ if not cls.__module__.startswith(stand_ins))
    return f"{stock.__module__.partition('.')[0]}.{stock.__name__}"


def family_of(backbone: nn.Module) -> Family:
    return FAMILIES[class_name(backbone)]


def backbones_in(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if class_name(module) in FAMILIES]


def classifier_in(model: nn.Module) -> Any:
    """The Transformers model inside any wrappers, or else the model itself."""
    return next((module for module in model.modules() if isinstance(module, PreTrainedModel)), model)
