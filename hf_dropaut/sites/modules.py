"""Questions about modules that every way of finding sites asks."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
CHANNELS_FIRST = (*CONVOLUTIONS, nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.GroupNorm)


def lookup(model: nn.Module, path: str) -> Any:
    """The module, parameter or attribute at `path`, or None."""
    found: Any = model
    for name in filter(None, path.split(".")):
        found = getattr(found, name, None)
    return found


def unadapted(module: Any) -> Any:
    """The layer inside PEFT's wrappers."""
    children = dict(module.named_children()) if isinstance(module, nn.Module) else {}
    inner = children.get("base_layer", children.get("original_module"))
    return module if inner is None else unadapted(inner)


def walk(module: nn.Module, path: str = "") -> Iterator[tuple[str, Any]]:
    """Like `named_modules`, but a layer that PEFT has wrapped counts as that layer, at the wrapper's path."""
    yield path, (layer := unadapted(module))
    for name, child in module.named_children() if layer is module else ():
        yield from walk(child, f"{path}.{name}" if path else name)


def is_linear(module: Any) -> bool:
    """Also GPT-2's Conv1D, which is a linear layer stored transposed."""
    return isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D"


def is_weighted(module: Any) -> bool:
    return is_linear(module) or isinstance(module, CONVOLUTIONS)


def output_axis(module: nn.Module) -> int:
    """The axis of a module's weight that runs over its output features."""
    return 1 if isinstance(module, nn.Embedding) or type(module).__name__ == "Conv1D" else 0


def full_shape(parameter: Tensor) -> torch.Size:
    """A parameter's shape, also while DeepSpeed has taken its values away."""
    return getattr(parameter, "ds_shape", parameter.shape)


def has_matrix(module: nn.Module) -> bool:
    """Whether a module holds more than vectors. FSDP flattens weights, so the classes of its layers count too."""
    return any(map(is_weighted, module.modules())) or any(len(full_shape(p)) > 1 for p in module.parameters())


def output_width(producer: Any) -> int:
    """From a layer's own attribute where it has one, since a quantised or sharded weight has another shape."""
    if isinstance(producer, Tensor):
        return full_shape(producer)[-1]
    for name in ("out_features", "embedding_dim", "out_channels", "nf"):
        if isinstance(width := getattr(producer, name, None), int):
            return width
    return full_shape(producer.weight)[output_axis(producer)]


def drop_path_rates(block: nn.Module, path: str) -> tuple[str, ...]:
    """The attributes that hold the rates of a block's own stochastic depth."""
    holders = [(inner, vars(module)) for inner, module in walk(block, path) if "drop_prob" in vars(module)]
    return tuple(f"{inner}.drop_prob" for inner, fields in holders if "block_size" not in fields)  # that is DropBlock


def nearest_parameter(model: nn.Module, path: str) -> Tensor | None:
    """A floating-point parameter as close to `path` as there is one. A model may span devices and dtypes."""
    while True:
        found = next((p for p in model.get_submodule(path).parameters() if p.is_floating_point()), None)
        if found is not None or not path:
            return found
        path = path.rpartition(".")[0]
