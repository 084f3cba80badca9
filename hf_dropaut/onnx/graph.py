"""From a PyTorch classifier to an ONNX graph with open sizes, which is checked at other sizes than its example's."""

import copy
import inspect
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import extract_model_from_parallel
from PIL import Image
from torch import Tensor, nn
from transformers import AutoImageProcessor, AutoTokenizer, PreTrainedModel

from ..batches import logits_of
from ..errors import DropAutError, brief
from ..skipping import scorers_of
from ..skipping.backbones import loop_state
from ..skipping.families import backbones_in, classifier_in
from ..skipping.refusals import why_not, why_not_attention
from .runtime import OnnxModel, named_inputs

_OPSET = 20  # the first with Gelu
_TOLERANCE = 1e-3  # of the largest logit, or of 1
_EXAMPLE = (2, 40)  # rows and tokens
_CHECKS = ((1, 9), (3, 150), (4, 61))


class Classifier(nn.Module):
    """A copy of a model in fp32 on the CPU, with its adapters merged. It takes `names` in order, and returns logits."""

    def __init__(self, model: Any, folder: Path, batch: Any) -> None:
        super().__init__()
        model = extract_model_from_parallel(copy.deepcopy(model), keep_fp32_wrapper=False)
        if hasattr(model, "active_peft_config") and model.active_peft_config.is_prompt_learning:
            raise DropAutError("Learned prompts cannot be merged into an ONNX file. Use LoRA.")
        self.model = model.merge_and_unload() if hasattr(model, "merge_and_unload") else model
        self.model.to("cpu").float().eval().requires_grad_(False)
        self.accepted = inspect.signature(self.model.forward).parameters.keys() & {"attention_mask", "token_type_ids"}
        if not (isinstance(self.model, PreTrainedModel) or hasattr(self.model, "pretrained_cfg")):
            raise DropAutError(f"export_onnx takes a Transformers or timm classifier, not {type(model).__name__}.")
        for backbone in backbones_in(self.model) if why_not(self.model) is None else ():
            if why_not_attention(backbone):
                self.model.set_attn_implementation("sdpa")
            loop_state(backbone).is_forced = True
        self.reads_text = getattr(self.model, "main_input_name", None) == "input_ids"
        self.names = self._text_names(folder) if self.reads_text else ["pixel_values"]
        self.image_shape = () if self.reads_text else self._image_shape(folder, batch)
        self.eval()

    def forward(self, *inputs: Tensor) -> Tensor:
        others = {name: x for name, x in zip(self.names, inputs, strict=True) if name in self.accepted}
        return logits_of(self.model(inputs[0], **others))

    def read(self, batch: Any) -> Tensor:
        return self(*named_inputs(batch, self.names).values())

    def example(self, rows: int, tokens: int) -> dict[str, Tensor]:
        """Random inputs. All rows but the first are padded, and each is a pair if the model takes token types."""
        generator = torch.Generator().manual_seed(tokens)
        if not self.reads_text:
            return {"pixel_values": torch.randn(rows, *self.image_shape, generator=generator)}
        config = self.model.config
        tokens = min(tokens, getattr(config, "max_position_embeddings", 512) - 2)
        mask = torch.arange(tokens) < tokens - torch.arange(rows)[:, None] * (tokens // 5)
        ids = torch.randint(config.vocab_size, mask.shape, generator=generator).where(mask, config.pad_token_id or 0)
        types = mask & (torch.arange(tokens) > 3) & (getattr(config, "type_vocab_size", 1) > 1)
        return named_inputs({"input_ids": ids, "attention_mask": mask, "token_type_ids": types}, self.names)

    def _saved(self, auto_class: Any, folder: Path, file: str) -> Any:
        """The tokenizer or processor in the folder, or else the model's own, if it is on this machine."""
        for name in filter(None, (str(folder), getattr(self.model, "name_or_path", ""))):
            if not Path(name).is_dir() or Path(name, file).exists():
                with suppress(OSError, ValueError):
                    return auto_class.from_pretrained(name, local_files_only=True)
        return None

    def _text_names(self, folder: Path) -> list[str]:
        tokenizer = self._saved(AutoTokenizer, folder, "tokenizer_config.json")
        has_types = "token_type_ids" in self.accepted and getattr(self.model.config, "type_vocab_size", 1) > 1
        has_types = has_types if tokenizer is None else "token_type_ids" in tokenizer("a")
        return ["input_ids", "attention_mask", *["token_type_ids"] * has_types]

    def _image_shape(self, folder: Path, batch: Any) -> tuple[int, ...]:
        if batch is None and (processor := self._saved(AutoImageProcessor, folder, "preprocessor_config.json")):
            batch = processor(Image.new("RGB", (64, 64)), return_tensors="pt")
        if batch is not None:
            return tuple(named_inputs(batch, ["pixel_values"])["pixel_values"].shape[1:])
        inner = getattr(self.model, "timm_model", self.model)
        if hasattr(inner, "pretrained_cfg"):
            channels, *size = inner.pretrained_cfg["input_size"]
            return getattr(inner, "in_chans", channels), *getattr(getattr(inner, "patch_embed", None), "img_size", size)
        if (size := getattr(inner.config, "image_size", None)) is None:
            raise DropAutError("The model does not say how large its images are. Pass some as batches=.")
        return inner.config.num_channels, *((size, size) if isinstance(size, int) else size)


def write_graph(classifier: Classifier, path: Path) -> None:
    example = tuple(classifier.example(*_EXAMPLE).values())
    if classifier(*example).ndim != 2:
        raise DropAutError(
            f"export_onnx takes a classifier or regressor of whole texts or images, and "
            f"{type(classifier_in(classifier)).__name__} has an output for each token."
        )
    axes = {0: "batch_size", 1: "sequence_length"} if classifier.reads_text else {0: "batch_size"}
    try:
        with warnings.catch_warnings(action="ignore"):  # of PyTorch's own deprecations
            program = torch.onnx.export(
                classifier,
                example,
                input_names=classifier.names,
                output_names=["logits"],
                dynamic_shapes=(tuple(axes for _ in example),),
                opset_version=_OPSET,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise DropAutError(f"PyTorch cannot export this model to ONNX: {brief(error.__cause__ or error)}") from error
    assert program is not None
    graph = program.model.graph
    for part in (graph, *graph, *graph.inputs, *graph.outputs, *graph.initializers.values()):
        part.metadata_props.clear()  # stack traces, with the paths of this machine
    for node in graph:  # ONNX Runtime would fuse an Add and a norm into a kernel that is several times slower on a CPU
        if node.op_type == "Add" and any(user.op_type == "LayerNormalization" for user in node.outputs[0].consumers()):
            node.op_type = "Sum"
    program.save(path)
    check_graph(classifier, OnnxModel(path))


def check_graph(classifier: Classifier, served: OnnxModel) -> None:
    """Where two tokens score alike, rounding may keep the other one. So one row of a model that skips may differ."""
    examples = [classifier.example(*size) for size in _CHECKS]
    expected, found = (torch.cat([read(example) for example in examples]) for read in (classifier.read, served))
    errors = ((found - expected).abs().amax(1) / expected.abs().max().clamp(min=1)).nan_to_num(torch.inf)
    scorers = scorers_of(classifier)
    if (errors > _TOLERANCE).sum() > (scorers is not None and scorers.skips) or errors[0] > _TOLERANCE:
        raise DropAutError(
            f"The ONNX graph does not give the model's logits: they differ by up to {errors.max():.2g} of their size. "
            "No file was kept. Serve this model with PyTorch."
        )
