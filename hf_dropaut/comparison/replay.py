"""The first steps of a run and the scores after them, as figures that tell whether its code still does the same."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from accelerate.utils import recursively_apply
from torch import Tensor, nn
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments, set_seed

from ..trainers.attributes import replaced
from .scoring import Evaluation
from .shared import shows_progress

Replay = dict[str, list[float]]  # by the name that a message gives each figure

STEPS = 8
_SUMS = 7  # for a set of tensors. A prime, so that no sum takes whole rows or columns, which may cancel.
_NOISE = 2.0  # on the logits
_TOLERANCE_ON_CPU = 1e-4
_TOLERANCE_ON_ACCELERATOR = 1e-2  # whose kernels add in no fixed order


def replay(trainer: Trainer, test: object) -> Replay:
    """Train for a few steps and score the result. The trainer is of no use afterwards."""
    recorder = _Recorder()
    handler = trainer.callback_handler
    handler.callbacks = [recorder, *(callback for callback in handler.callbacks if not shows_progress(callback))]
    training_step = trainer.training_step
    losses = []

    def recorded_step(*args: Any, **kwargs: Any) -> Tensor:
        loss = training_step(*args, **kwargs)
        losses.append(loss.item())
        return loss

    set_seed(trainer.args.seed)
    with replaced(trainer, "training_step", recorded_step):
        trainer.train()
    moved = _sums_of_weights(trainer.model) - recorder.first_weights
    figures = {"first losses": losses, "first gradients": recorder.gradients, "first updates": moved.tolist()}
    return figures | {f"scoring of {name}": [value] for name, value in _score_with_noise(trainer, test).items()}


def replay_differences(stored: Mapping[str, list[float]], new: Mapping[str, list[float]]) -> list[str]:
    """Return the names of the figures that differ by more than rounding."""
    return [name for name in {**new, **stored} if not _is_close(stored.get(name, []), new.get(name, []))]


def _is_close(first: list[float], second: list[float]) -> bool:
    if len(first) != len(second):
        return False
    tolerance = _TOLERANCE_ON_ACCELERATOR if torch.accelerator.is_available() else _TOLERANCE_ON_CPU
    largest = np.abs(first).max(initial=0, where=np.isfinite(first))
    return bool(np.allclose(first, second, rtol=0, atol=tolerance * largest, equal_nan=True))


class _Recorder(TrainerCallback):
    """Note the first weights and each step's gradients, and stop the run."""

    def __init__(self) -> None:
        self.first_weights = np.zeros(_SUMS)
        self.gradients: list[float] = []

    def on_train_begin(self, *_: Any, model: nn.Module, **__: Any) -> None:
        self.first_weights = _sums_of_weights(model)

    def on_pre_optimizer_step(self, *_: Any, model: nn.Module, **__: Any) -> None:
        self.gradients += _sums(weight.grad for weight in model.parameters() if weight.grad is not None).tolist()

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        control.should_training_stop |= state.global_step >= STEPS


def _sums_of_weights(model: nn.Module) -> np.ndarray:
    return _sums(weight for weight in model.parameters() if weight.requires_grad)


def _sums(tensors: Iterable[Tensor]) -> np.ndarray:
    """Add up every seventh number, from each of seven starts. Unlike a norm, that shows a change of direction."""
    sums = np.zeros(_SUMS)
    for tensor in tensors:
        numbers = tensor.detach().to_dense().cpu().flatten()
        sums += [float(numbers[start::_SUMS].sum(dtype=torch.float64)) for start in range(_SUMS)]
    return sums


def _score_with_noise(trainer: Trainer, test: object) -> dict[str, float]:
    """A model this young may give every row one answer, on which different metrics agree. Noise varies the answers."""
    prediction_step = trainer.prediction_step
    generator = torch.Generator().manual_seed(0)

    def add_noise(logits: Tensor) -> Tensor:
        if not logits.is_floating_point():
            return logits
        return logits + _NOISE * torch.randn(logits.shape, generator=generator).to(logits)

    def noisy_step(*args: Any, **kwargs: Any) -> tuple[Any, Any, Any]:
        loss, logits, labels = prediction_step(*args, **kwargs)
        return loss, recursively_apply(add_noise, logits), labels

    set_seed(0)
    with replaced(trainer, "prediction_step", noisy_step):
        return {name: score.value for name, score in Evaluation(trainer, is_rehearsal=True).run(test).items()}
