"""The encoders whose blocks can be given fewer tokens. Each has been checked against its stock model."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from .modules import lookup


@dataclass(frozen=True)
class Layout:
    """Paths in a backbone. `last_norm` follows the blocks, and heads read the first `prefix_tokens` by position.

    With `has_windows`, some blocks let a token see only those near it.
    """

    blocks: str
    last_norm: str | None = None
    prefix_tokens: int = 1
    reads_text: bool = False
    has_windows: bool = False


ATTENTIONS = ("sdpa", "eager")  # the others take no additive mask
LAYOUTS = {
    "transformers.BertModel": Layout("encoder.layer", reads_text=True),
    "transformers.RobertaModel": Layout("encoder.layer", reads_text=True),
    "transformers.XLMRobertaModel": Layout("encoder.layer", reads_text=True),
    "transformers.DistilBertModel": Layout("transformer.layer", reads_text=True),
    "transformers.ModernBertModel": Layout("layers", "final_norm", reads_text=True, has_windows=True),
    "transformers.ViTModel": Layout("layers", "layernorm"),
    "transformers.DeiTModel": Layout("layers", "layernorm", prefix_tokens=2),
    "transformers.Dinov2Model": Layout("encoder.layer", "layernorm"),
    "timm.VisionTransformer": Layout("blocks", "norm"),
    "timm.VisionTransformerDistilled": Layout("blocks", "norm"),
}


@dataclass(frozen=True)
class Encoder:
    backbone: Any
    layout: Layout

    @property
    def is_timm(self) -> bool:
        return class_name(self.backbone).startswith("timm.")

    @property
    def blocks(self) -> list[nn.Module]:
        return list(lookup(self.backbone, self.layout.blocks))

    @property
    def last_norm(self) -> nn.Module | None:
        return lookup(self.backbone, self.layout.last_norm) if self.layout.last_norm else None

    @property
    def width(self) -> int:
        return self.backbone.embed_dim if self.is_timm else self.backbone.config.hidden_size

    @property
    def prefix_tokens(self) -> int:
        return self.backbone.num_prefix_tokens if self.is_timm else self.layout.prefix_tokens

    @property
    def attention(self) -> str:
        return "sdpa" if self.is_timm else self.backbone.config._attn_implementation

    @property
    def mask_name(self) -> str:
        """The name of its blocks' second argument."""
        return "attn_mask" if self.is_timm else "attention_mask"


def class_name(module: nn.Module) -> str:
    """Such as "timm.Block". The classes that patching and FSDP put in place count as those that they stand for."""
    stand_ins = ("hf_dropaut.patching", "torch.distributed.fsdp")
    stock = next(cls for cls in type(module).__mro__ if not cls.__module__.startswith(stand_ins))
    return f"{stock.__module__.partition('.')[0]}.{stock.__name__}"


def encoders_in(model: nn.Module) -> list[Encoder]:
    return [Encoder(module, LAYOUTS[name]) for module in model.modules() if (name := class_name(module)) in LAYOUTS]
