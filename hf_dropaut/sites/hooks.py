"""Running a layer on the hidden states that enter or leave a module, whatever they are packed in."""

from collections.abc import Callable, MutableMapping
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from transformers import PreTrainedModel

from ..layers import LevelDropout
from .modules import lookup

Layer = Callable[[Tensor], Tensor]
LayerFinder = Callable[[nn.Module], nn.Module | None]


def on_input(layer: Layer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if args:
        return (on_output(layer, args[0]), *args[1:]), kwargs
    name = "hidden_states" if "hidden_states" in kwargs else next(k for k, v in kwargs.items() if isinstance(v, Tensor))
    return args, kwargs | {name: on_output(layer, kwargs[name])}


def on_output(layer: Layer, output: Any) -> Any:
    if isinstance(output, Tensor):
        return layer(output) if output.is_floating_point() else output
    if isinstance(output, MutableMapping) and output:
        name = next(iter(output))
        output[name] = on_output(layer, output[name])
    elif isinstance(output, tuple | list) and output:
        items = (on_output(layer, output[0]), *output[1:])
        return type(output)(*items) if hasattr(output, "_fields") else type(output)(items)
    return output


def classifier_path(model: nn.Module, site_path: str) -> str:
    """The path of the image classifier whose patches a site may remove. In Transformers it holds the backbone."""
    backbone = site_path.rpartition(".")[0]
    return backbone.rpartition(".")[0] if isinstance(lookup(model, backbone), PreTrainedModel) else backbone


def shorten_within(classifier: nn.Module, find_layer: LayerFinder) -> list[RemovableHandle]:
    """Let dropped patches leave the sequence, in calls that ask the classifier for nothing but its logits.

    Whoever calls the backbone, or asks for hidden states or attentions, expects every patch.
    """
    return [
        classifier.register_forward_pre_hook(partial(_before_classifying, find_layer), with_kwargs=True),
        classifier.register_forward_hook(partial(_after_classifying, find_layer), always_call=True),
    ]


def _before_classifying(find_layer: LayerFinder, classifier: nn.Module, args: object, kwargs: dict[str, Any]) -> None:
    config = getattr(classifier, "config", None)
    names = ("output_hidden_states", "output_attentions")
    wants_features = any(kwargs.get(name) or getattr(config, name, False) for name in names)
    _set_shortens(find_layer(classifier), not wants_features)


def _after_classifying(find_layer: LayerFinder, classifier: nn.Module, args: object, output: object) -> None:
    _set_shortens(find_layer(classifier), False)


def _set_shortens(layer: nn.Module | None, shortens: bool) -> None:
    for module in () if layer is None else layer.modules():  # PEFT may have wrapped it
        if isinstance(module, LevelDropout):
            module.shortens = shortens
