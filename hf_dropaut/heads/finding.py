"""A classifier's head, the linear layer that gives its logits, and whether its weights can safely be changed."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor, nn

from ..batches import unwrap, writes_text

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_NOT_LINEAR = "the model's logits are not the output of one linear layer"
_LANGUAGE_MODEL = "a language model is left as it is"


class UnsuitableHeadError(Exception):
    """The model must stay as it is. The message is the reason, as a phrase for a user."""


def why_not_change_head(model: nn.Module) -> str | None:
    """Why this model's head must stay as it is whatever the data, as a phrase for a user. None if it may change.

    It runs nothing. With None, a pass over the data may still find a reason.
    """
    model = unwrap(model)
    if reason := _why_not_a_classifier(model):
        return reason
    if any(type(p).__name__ in ("DTensor", "FlatParameter") or hasattr(p, "ds_numel") for p in model.parameters()):
        return "the model's weights are sharded"  # by FSDP, tensor parallelism or DeepSpeed's third stage
    layers = linear_layers(model)
    if width := stated_classes(model):
        layers = {name: layer for name, layer in layers.items() if layer.out_features == width} or layers
    reasons = []
    for name in reversed(layers):
        if (reason := _why_not_write(model, name)) is None:
            return None
        reasons.append(reason)
    return reasons[0] if reasons else _NOT_LINEAR


def linear_layers(model: nn.Module) -> dict[str, nn.Linear]:
    return {name: module for name, module in model.named_modules() if isinstance(module, nn.Linear)}


def stated_classes(model: nn.Module) -> int | None:
    """The number of labels, if the model's class and config give it."""
    return model.config.num_labels if _is_named_a_classifier(model) else None  # type: ignore[union-attr,return-value]


def problem_type(model: nn.Module) -> str | None:
    return getattr(getattr(model, "config", None), "problem_type", None)


def trace_head(model: nn.Module, names: Iterable[str], forward: Callable[[], Tensor]) -> tuple[str, Tensor]:
    """Call `forward` for the logits. Return them with the name of the layer, among `names`, whose output they are."""
    calls: Counter[str] = Counter()
    latest: dict[int, tuple[str, Tensor]] = {}  # by width, so that few activations are held

    def record(name: str, layer: nn.Module, args: object, output: Tensor) -> None:
        calls[name] += 1
        if isinstance(output, Tensor) and not output.is_nested:
            latest[output.shape[-1]] = (name, output.clone())  # the model may go on to change it in place

    with ExitStack() as hooks:
        for name in names:
            hooks.enter_context(model.get_submodule(name).register_forward_hook(partial(record, name), prepend=True))
        logits = forward()
    if not logits.isfinite().all():
        raise UnsuitableHeadError("the model's logits are not all finite")
    for name, output in latest.values():
        if calls[name] == 1 and (matched := _as_output(logits, output)) is not None:
            return name, matched
    raise UnsuitableHeadError(_NOT_LINEAR)


def check_head(model: nn.Module, name: str, logits: Tensor) -> None:
    """Raise if the layer that gave these logits must not be changed."""
    vocabularies = [module.num_embeddings for module in model.modules() if isinstance(module, nn.Embedding)]
    is_over_tokens = logits.ndim > 2 and bool(vocabularies) and not _is_named_a_classifier(model)
    if is_over_tokens and logits.shape[-1] in (vocabularies[0], max(vocabularies)):
        raise UnsuitableHeadError(_LANGUAGE_MODEL)
    if logits.ndim > 2 and _has_transitions(model, logits.shape[-1]):
        raise UnsuitableHeadError("the model scores the steps from tag to tag, as a CRF does, so its tags would change")
    if reason := _why_not_write(model, name):
        raise UnsuitableHeadError(reason)


def _has_transitions(model: nn.Module, tags: int) -> bool:
    """Whether a matrix outside the usual layers has a row and a column for each tag, and maybe for start and stop."""
    shapes = [(size, size) for size in range(tags, tags + 3)]
    hosts = (module for module in model.modules() if not isinstance(module, nn.Linear | nn.Embedding | nn.RNNBase))
    return any(tensor.shape in shapes for host in hosts for tensor in _own_tensors(host))


def _own_tensors(module: nn.Module) -> Iterable[Tensor]:
    return itertools.chain(module.parameters(recurse=False), module.buffers(recurse=False))


def _as_output(logits: Tensor, output: Tensor) -> Tensor | None:
    """The logits with the layer's features on the last axis, if they are its output and nothing more."""
    output = output.to(logits)
    if output.shape[-1] == 1 and logits.shape == output.shape[:-1]:
        logits = logits[..., None]
    if logits.shape[-1] != output.shape[-1]:
        return None
    if logits.numel() == output.numel():
        return logits if torch.equal(logits.flatten(), output.flatten()) else None
    if output.ndim == 3 and logits.shape == output[:, 0].shape:  # a decoder classifies every token, then picks one
        return logits if (output == logits[:, None]).all(-1).any(-1).all() else None
    return None


def _why_not_a_classifier(model: nn.Module) -> str | None:
    core = _inside_peft(model)
    if writes_text(core) or type(core).__name__.endswith("ForMaskedLM"):
        return _LANGUAGE_MODEL
    is_named = _is_named_a_classifier(model)
    has_one_output = is_named and core.config.num_labels == 1  # type: ignore[union-attr]
    if problem_type(core) == "regression" or (has_one_output and problem_type(core) != "multi_label_classification"):
        return "a regression or a ranking has no class probabilities"
    library = type(core).__module__.partition(".")[0]
    if library in ("transformers", "sentence_transformers") and not is_named:
        return f"{type(core).__name__} is not a classifier of texts, tokens, images or sounds"
    return None


def _inside_peft(model: nn.Module) -> nn.Module:
    return model.get_base_model() if hasattr(type(model), "get_base_model") else model  # type: ignore[operator]


def _is_named_a_classifier(model: nn.Module) -> bool:
    core = _inside_peft(model)
    has_labels = hasattr(getattr(core, "config", None), "num_labels")
    return has_labels and any("Classification" in parent.__name__ for parent in type(core).__mro__)


def _why_not_write(model: nn.Module, name: str) -> str | None:
    layer = model.get_submodule(name)
    own = dict(layer.named_parameters(recurse=False))
    if any(type(parameter) is not nn.Parameter or parameter.dtype not in _FLOATS for parameter in own.values()):
        return "the last layer's weights are quantised"
    is_plain = type(layer).forward is nn.Linear.forward and "weight" in own and own.keys() <= {"weight", "bias"}
    if not is_plain or (layer.bias is not None and "bias" not in own):
        return "the last layer is not a plain nn.Linear"
    if own["weight"].is_meta or own["weight"].shape != (layer.out_features, layer.in_features):
        return "the last layer's weights are sharded or offloaded"
    parents = itertools.accumulate(name.split("."), lambda path, part: f"{path}.{part}")
    if any(hasattr(model.get_submodule(path), "base_layer") for path in parents):
        return "the last layer has an adapter, which would not save a change to it"
    if not all(parameter.requires_grad for parameter in own.values()):
        return "the last layer's weights are frozen"
    for module in model.modules():
        others = _own_tensors(module)
        if module is not layer and any(_overlap(other, ours) for other in others for ours in own.values()):
            return "the last layer's weights are tied to others"
    return None


def _overlap(first: Tensor, second: Tensor) -> bool:
    """Whether two tensors share memory. One storage is no sign of that: a whole checkpoint may be mapped as one."""
    if first.device != second.device or first.layout != torch.strided or type(first) not in (Tensor, nn.Parameter):
        return False
    return first.data_ptr() < second.data_ptr() + second.nbytes and second.data_ptr() < first.data_ptr() + first.nbytes
