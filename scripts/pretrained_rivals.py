"""What a user might do in place of the one line: a grid over dropout, the best epoch, or NEFTune."""

import time
from typing import Any

import transformers as tf
from torch import Tensor, nn

from pretrained_scores import predict, score
from pretrained_tasks import ANSWERS, IMAGES, Prepared, Task

STOCK = "stock"
STEERED = "steered"
GRID = "grid"
NEFTUNE = "neftune"
METHODS = (STOCK, STEERED, GRID, NEFTUNE)
GRID_RATES = (0.0, 0.1, 0.2, 0.3)
GRID_PREFIX = "dropout-"
NEFTUNE_ALPHA = 5.0  # the smallest in Jain et al. 2023


def members(method: str, task: Task) -> list[str]:
    """The runs that a method makes of a task. The stock run stands for the grid's rate that the model came with."""
    if method == GRID:
        own_rate = 0.0 if task.form in (IMAGES, ANSWERS) else 0.1
        return [f"{GRID_PREFIX}{rate}" for rate in GRID_RATES if rate != own_rate]
    return [] if method == NEFTUNE and task.form != ANSWERS else [method]


def set_dropout(model: nn.Module, method: str) -> None:
    for module in model.modules() if method.startswith(GRID_PREFIX) else ():
        if isinstance(module, nn.Dropout):
            module.p = float(method.removeprefix(GRID_PREFIX))


class BestEpoch(tf.TrainerCallback):
    """Keep the weights of the epoch with the best validation score, and count the time that this takes."""

    def __init__(self, prepared: Prepared, form: str) -> None:
        self.prepared = prepared
        self.form = form
        self.scores: list[float] = []
        self.weights: dict[str, Tensor] = {}
        self.cpu_seconds = 0.0
        self.seconds = 0.0

    @property
    def score(self) -> float:
        return min(self.scores) if self.form == ANSWERS else max(self.scores)

    def on_epoch_end(self, *_: Any, **__: Any) -> None:
        cpu_start, start = time.process_time(), time.monotonic()
        self.scores.append(score(predict(self.prepared, self.prepared.validation, self.form), self.form))
        if self.scores[-1] == self.score:
            self.weights = {name: tensor.clone() for name, tensor in self.prepared.model.state_dict().items()}
        self.cpu_seconds += time.process_time() - cpu_start
        self.seconds += time.monotonic() - start
