"""What the papers' networks share: Keras's initialisation, the loss, and grey input."""

from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel, initialization
from transformers.modeling_outputs import SequenceClassifierOutput


class PaperModel(PreTrainedModel):
    """A classifier in one piece. It has no separate backbone."""

    main_input_name = "pixel_values"

    def _init_weights(self, module: nn.Module) -> None:
        """Both papers use TensorFlow, whose defaults these are."""
        if isinstance(module, nn.Linear | nn.Conv2d):
            initialization.xavier_uniform_(module.weight)
            if module.bias is not None:
                initialization.zeros_(module.bias)
        elif isinstance(module, nn.Embedding):
            initialization.uniform_(module.weight, -0.05, 0.05)
        else:
            super()._init_weights(module)

    def _pixels(self, pixel_values: Tensor) -> Tensor:
        """Pipelines open every image as RGB, so a one-channel model averages the channels."""
        pixels = pixel_values.to(self.dtype)
        return pixels.mean(1, keepdim=True) if self.config.num_channels == 1 else pixels

    def _output(self, logits: Tensor, labels: Tensor | None) -> Any:
        loss = None if labels is None else nn.functional.cross_entropy(logits.float(), labels)
        return SequenceClassifierOutput(loss=loss, logits=logits)
