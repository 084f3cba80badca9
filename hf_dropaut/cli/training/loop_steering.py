"""How the training loop steers: through `hf_dropaut.steer`, as any user's loop does."""

import math
from collections.abc import Callable, Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np
from torch import Tensor, nn

import hf_dropaut as hd
from accelerate import Accelerator
from hf_dropaut.layers import all_layers
from hf_dropaut.layers.kinds import ELEMENT

from ..data.batching import Batch, Examples, shuffled_batches
from .checkpoints import Progress

_HELD_OUT = 11  # a random stream
_LOG_POINTS = 100


class ValidationBatches(Sequence[Batch]):
    """This process's share of the whole validation batches. Each is made when it is asked for."""

    def __init__(self, examples: Examples, size: int, seed: int, accelerator: Accelerator) -> None:
        batches = shuffled_batches(examples, size, 1, np.random.default_rng([seed, _HELD_OUT]))
        whole = [batch for batch in batches if len(batch) == size] or batches
        self.examples = examples
        self.batches = whole[accelerator.process_index :: accelerator.num_processes] or whole

    def __len__(self) -> int:
        return len(self.batches)

    def __getitem__(self, index: Any) -> Any:
        return self.examples.batch(self.batches[index].tolist())


class LossLog:
    """Stands in for a `Steering` where no dropout is steered, and keeps the history of the training loss."""

    def __init__(self, total_steps: int, drop_rate: Callable[[], float]) -> None:
        self.total_steps = total_steps
        self.drop_rate = drop_rate
        self.history: list[hd.Reading] = []
        self._losses: list[float | Tensor] = []
        self._steps = 0

    def step(self, loss: Tensor) -> None:
        self._steps += 1
        self._losses.append(loss)
        if self._steps % max(4, self.total_steps // _LOG_POINTS) == 0 or self._steps == self.total_steps:
            self.history.append(hd.Reading(self._steps, fmean(map(float, self._losses)), self.drop_rate()))
            self._losses = []

    def state_dict(self) -> dict[str, Any]:
        return {"losses": list(map(float, self._losses)), "history": [reading.to_dict() for reading in self.history]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.history = [hd.Reading(**reading) for reading in state["history"]]
        self._losses = list(state["losses"])
        self._steps = state["step"]

    def close(self, *, kept_step: int | None = None) -> None:
        """There is nothing to undo."""

    abandon = close


def is_steered(model: nn.Module) -> bool:
    return any(layer.steered for layer in all_layers(model).values())


def mean_rate(model: nn.Module, batch: Batch | None) -> float:
    """The mean rate of element dropout, or else of all kinds. AD networks are measured on `batch`."""
    layers = all_layers(model)
    if not layers:
        return fmean([module.p for module in model.modules() if isinstance(module, nn.Dropout)] or [0.0])
    rates = hd.drop_rates(model, batch)
    return fmean([rate for name, rate in rates.items() if layers[name].kind == ELEMENT] or rates.values())


def held_strength(strength: float) -> list[hd.Reading]:
    """The schedule of `--strength`."""
    return [hd.Reading(0, math.nan, math.nan, strength=strength)]


def replayed(earlier: Progress, steps_per_epoch: int) -> list[hd.Reading]:
    """The schedule that gives each epoch the strength that it had in an earlier run, on fewer examples."""
    assert earlier.best is not None
    stretch = earlier.best["epoch"] * steps_per_epoch / earlier.best["step"]
    return [
        hd.Reading(math.ceil(past["step"] * stretch), past["loss"], past["drop_rate"], strength=past["strength"])
        for past in earlier.steering["history"]
        if "strength" in past
    ] or held_strength(0.0)
