"""The mean of a language model's adapter over its run, kept in place of the last weights if held-out data prefer it.

It is stochastic weight averaging (Izmailov et al. 2018) under the user's own learning rate schedule.
"""

import math
from collections.abc import Callable, Mapping
from pathlib import Path
from statistics import fmean, stdev

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

FILE = "hf_dropaut_average.safetensors"  # in a checkpoint
FIRST_SHARE = 0.3  # of the run, which is left out of the mean
SNAPSHOTS = 60  # the fewest in a whole run that has as many steps
LEAST_EVIDENCE = 2.0  # standard errors of the fall in held-out loss
MIN_BATCHES = 6


def is_adapted_language_model(model: nn.Module) -> bool:
    """Whether it writes text, and trains adapters of plain tensors."""
    is_plain = all(type(parameter) is nn.Parameter for parameter in model.parameters() if parameter.requires_grad)
    configs = getattr(model, "peft_config", None) or {}
    prunes = any(config.peft_type == "ADALORA" for config in configs.values())  # the mean would undo its ranks
    return bool(configs) and getattr(model, "can_generate", bool)() and is_plain and not prunes


class AdapterAverage:
    """The mean lies in fp32 on the CPU, so it takes none of a device's memory."""

    def __init__(self, model: nn.Module, total_steps: int) -> None:
        self._parameters = {name: tensor for name, tensor in model.named_parameters() if tensor.requires_grad}
        self._total_steps = total_steps
        self._mean: dict[str, Tensor] = {}
        self._count = 0

    def update(self, step: int) -> None:
        if step <= FIRST_SHARE * self._total_steps or step % max(1, self._total_steps // SNAPSHOTS):
            return
        self._count += 1
        for name, parameter in self._parameters.items():
            weights = parameter.detach().to("cpu", torch.float32, copy=True).contiguous()
            self._mean.setdefault(name, weights).lerp_(weights, 1 / self._count)

    def save(self, checkpoint: Path) -> None:
        if self._count and checkpoint.is_dir():
            partial = checkpoint / f"{FILE}.partial"
            save_file(self._mean, partial, {"count": str(self._count)})
            partial.replace(checkpoint / FILE)

    def load(self, checkpoint: Path) -> None:
        """From a checkpoint that has no mean, a new one begins."""
        if (checkpoint / FILE).is_file():
            with safe_open(checkpoint / FILE, "pt") as file:
                if set(file.keys()) == self._parameters.keys():
                    self._mean = {name: file.get_tensor(name).clone() for name in self._parameters}
                    self._count = int(file.metadata()["count"])

    def keep_if_better(self, held_out_losses: Callable[[], list[float]]) -> str | None:
        """Put the mean into the model if it clearly lowers the losses of the held-out batches. Says what was done."""
        if self._count < 2:
            return None
        before = held_out_losses()
        if len(before) < MIN_BATCHES:
            return f"The adapter has its last weights: judging their mean takes {MIN_BATCHES} held-out batches."
        last = {name: parameter.detach().to("cpu", copy=True) for name, parameter in self._parameters.items()}
        is_better = False
        try:
            self._assign(self._mean)
            after = held_out_losses()
            is_better = _is_clear([old - new for old, new in zip(before, after, strict=True)])
        finally:
            if not is_better:
                self._assign(last)
        if not is_better:
            return "The adapter has its last weights, since their mean over the run is not clearly better."
        return (
            f"The adapter is the mean of {self._count} of its steps, which took the held-out loss "
            f"from {fmean(before):.3f} to {fmean(after):.3f}."
        )

    @torch.no_grad()
    def _assign(self, weights: Mapping[str, Tensor]) -> None:
        for name, parameter in self._parameters.items():
            parameter.copy_(weights[name])


def _is_clear(gains: list[float]) -> bool:
    return all(map(math.isfinite, gains)) and fmean(gains) > LEAST_EVIDENCE * stdev(gains) / math.sqrt(len(gains))
