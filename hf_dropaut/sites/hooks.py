"""Running a layer on the hidden states that enter or leave a module, whatever they are packed in."""

from collections.abc import Callable, MutableMapping
from typing import Any

from torch import Tensor

Layer = Callable[[Tensor], Tensor]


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
