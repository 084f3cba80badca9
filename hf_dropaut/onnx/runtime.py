"""Running and quantising an ONNX file with ONNX Runtime."""

import logging
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..batches import split_labels

# Which linear layers get int8, by their numbers of inputs and outputs: from the fastest file to the most exact.
# The inputs of an MLP's second layer have the largest outliers.
QUANTIZATIONS: dict[str, Callable[[int, int], bool]] = {
    "every linear layer of the blocks": lambda inputs, outputs: True,
    "all but the second layer of each MLP": lambda inputs, outputs: inputs <= outputs,
    "only the layers that widen": lambda inputs, outputs: inputs < outputs,
}
_LARGEST_FILE = 2**31 - 2**24  # ONNX keeps the weights of a larger model in a second file


class OnnxModel:
    """From a batch to its logits. It takes the batches that the PyTorch model does."""

    def __init__(self, path: Path) -> None:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        options.log_severity_level = 3
        self.session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])

    def __call__(self, batch: Any) -> Tensor:
        inputs = named_inputs(batch, [argument.name for argument in self.session.get_inputs()])
        return torch.from_numpy(self.session.run(["logits"], {name: x.numpy() for name, x in inputs.items()})[0])


def named_inputs(batch: Any, names: list[str]) -> dict[str, Tensor]:
    """The batch's inputs of these names, on the CPU. A text's mask and token types default as in the model."""
    inputs = split_labels(batch)[0]
    if not isinstance(inputs, Mapping):
        inputs = dict(zip(names, [inputs] if isinstance(inputs, Tensor) else inputs, strict=False))
    if names == ["pixel_values"]:
        return {"pixel_values": inputs.get("pixel_values", inputs.get("x")).detach().to("cpu", torch.float32)}
    ids = inputs["input_ids"]
    given = {"attention_mask": torch.ones_like(ids), "token_type_ids": torch.zeros_like(ids), **inputs}
    return {name: given[name].to("cpu", torch.int64) for name in names}


def quantize(source: Path, target: Path, is_chosen: Callable[[int, int], bool]) -> bool:
    """Write a copy with dynamic int8 in the chosen linear layers. False if there are none.

    Weights get 7 bits and a scale for each output, so that CPUs without VNNI give the same answers and do not overflow.
    """
    import onnx
    from onnxruntime.quantization import quantize_dynamic

    model = onnx.load(source)
    shapes = {weight.name: weight.dims for weight in model.graph.initializer if len(weight.dims) == 2}
    products = [node for node in model.graph.node if node.op_type == "MatMul" and node.input[1] in shapes]
    chosen = [node.name for node in products if is_chosen(*shapes[node.input[1]])]
    if not chosen:
        return False
    is_large = sum(path.stat().st_size for path in source.parent.glob(f"{source.name}*")) > _LARGEST_FILE
    with ExitStack() as cleanup:
        cleanup.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.WARNING)  # its advice to optimise first, which the exporter has done
        options = {"per_channel": True, "reduce_range": True, "use_external_data_format": is_large}
        quantize_dynamic(model, target, op_types_to_quantize=["MatMul"], nodes_to_quantize=chosen, **options)
    return True
