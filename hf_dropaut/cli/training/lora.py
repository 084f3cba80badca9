"""`--lora`."""

from typing import Any

from hf_dropaut.layers import named_layers
from hf_dropaut.sites.modules import is_linear, walk


def with_adapters(model: Any, rank: int, alpha: float) -> Any:
    """Adapters on the backbone's linear layers. The head trains whole, unless it is a language model's."""
    from peft import LoraConfig, get_peft_model

    modules, output = dict(walk(model)), model.get_output_embeddings()
    backbone = set(model.base_model.modules())
    sinks = {layer.site.sink for layer in named_layers(model).values() if layer.site.head}
    heads = {
        path: m for path, m in modules.items() if m not in backbone or path in sinks or "pooler" in path.split(".")
    }
    trained = [p for m in heads.values() if output is None for p in m.parameters(recurse=False) if p.requires_grad]
    targets = [
        path
        for path, module in modules.items()
        if path not in heads and (is_linear(module) or (type(module).__name__ == "Conv2d" and module.groups == 1))
    ]
    is_transposed = any(type(modules[path]).__name__ == "Conv1D" for path in targets)
    adapted = get_peft_model(
        model, LoraConfig(r=rank, lora_alpha=alpha, target_modules=targets, fan_in_fan_out=is_transposed)
    )
    for parameter in trained:
        parameter.requires_grad_(True)
    return adapted
