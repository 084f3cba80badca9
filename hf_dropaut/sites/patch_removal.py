"""Token dropout that shortens an image classifier's sequence (PatchDropout, Liu et al. 2022)."""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..layers import LevelDropout
from ..layers.tokens import Cut, Kept, best_slots, cut_to
from .encoders import ATTENTIONS, Encoder, encoders_in
from .modules import lookup
from .shortening import Hooks, Shortener, asks_for

LayerFinder = Callable[[nn.Module], nn.Module | None]
_shortening: dict[int, list[LevelDropout]] = {}  # the layers of the call that each thread is in


class PatchRemover(Shortener):
    """Removes what a layer drops, in calls that ask the classifier for nothing but its logits.

    Whoever calls the backbone, or asks for hidden states or attentions, gets zeroed patches.
    """

    is_in_use = False

    def __init__(self, encoder: Encoder, find_layer: LayerFinder) -> None:
        super().__init__(encoder)
        self.find_layer = find_layer

    def cut(self, index: int, x: Tensor, slots: Callable[[], Kept]) -> Cut | None:
        layers = _shortening.get(threading.get_ident(), []) if index == 0 else []
        layer = next((layer for layer in layers if layer.is_removal_due), None)
        if layer is None:
            return None
        kept, prefix = slots(), layer.prefix_tokens
        width = prefix + max(1, round((1 - layer.rate) * (x.shape[1] - prefix)))
        if width >= x.shape[1]:
            return None
        counts = (kept.lengths * width // x.shape[1]).clamp(min=prefix + 1)
        return cut_to(kept, best_slots(torch.rand(x.shape[:2], device=x.device), kept, prefix, width), counts)

    def before_classifying(self, classifier: nn.Module, args: object, kwargs: dict[str, Any]) -> None:
        wants_features = any(asks_for(classifier, kwargs, f"output_{name}") for name in ("hidden_states", "attentions"))
        if torch.compiler.is_compiling() or wants_features or self.encoder.attention not in ATTENTIONS:
            return
        holder = self.find_layer(classifier) or nn.Identity()
        layers = [module for module in holder.modules() if isinstance(module, LevelDropout)]  # PEFT may have wrapped it
        _shortening[threading.get_ident()] = layers
        for layer in layers:
            layer.shortens = True
            self.is_in_use |= classifier.training and layer.rate > 0

    def after_classifying(self, classifier: nn.Module, args: object, output: object) -> None:
        if not torch.compiler.is_compiling():
            stop_removing()


def stop_removing() -> None:
    """Zero the dropped patches in the rest of this call. Only one `Shortener` can cut the rows of a pass."""
    for layer in _shortening.pop(threading.get_ident(), ()):
        layer.shortens = False
        layer.is_removal_due = False


def classifier_path(model: nn.Module, site_path: str) -> str:
    """The path of the image classifier whose patches a site may remove. In Transformers it holds the backbone."""
    backbone = site_path.rpartition(".")[0]
    return backbone.rpartition(".")[0] if isinstance(lookup(model, backbone), PreTrainedModel) else backbone


def shorten_within(classifier: nn.Module, find_layer: LayerFinder) -> Hooks:
    """Let the patches that a layer drops leave the sequence. In an encoder that was not checked, they are zeroed."""
    encoders = encoders_in(classifier)
    if not encoders:
        return []
    remover = PatchRemover(encoders[0], find_layer)
    return [
        (classifier, classifier.register_forward_pre_hook(remover.before_classifying, with_kwargs=True)),
        (classifier, classifier.register_forward_hook(remover.after_classifying, always_call=True)),
        *remover.install(),
    ]
