"""`Method`: the hooks that every way to train calls, and the `Result` that a method gives."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

from torch import Tensor, nn

from ..layers.config import KindsChoice
from .run import Run


@dataclass(frozen=True)
class Options:
    """The arguments of `steer` that switch methods. Without `steer_dropout`, the losses are only recorded."""

    kinds: KindsChoice | None = None
    every: int | None = None
    schedule: Sequence[Any] | None = None
    steer_dropout: bool = True
    head_start: bool = True
    average: bool = True
    calibrate: bool = True
    skip_tokens: bool | float = False


@dataclass(frozen=True)
class Outlook:
    """What is known of a run that has no held-out data, before it begins. `rows` is 0 if they cannot be counted."""

    model: nn.Module
    is_pretrained: bool
    rows: int
    epochs: float


class Result(Protocol):
    """A frozen dataclass of plain data: what a method did, with its figures. `str` says it on one line."""

    @property
    def reason(self) -> str | None:
        """Why the method did nothing, as a phrase for a user. None if it did something."""


class Method:
    """One thing that is done to a run. A subclass overrides the hooks that it needs. All processes call each hook."""

    name: ClassVar[str]  # its key in results.json

    def __init__(self, options: Options) -> None:
        """Refuse options that make no sense."""
        self.options = options

    def held_out_share(self, outlook: Outlook) -> float:
        """The share of the training rows that is worth setting aside for this method."""
        return 0.0

    def applies(self, run: Run) -> bool:
        return True

    def begin(self, run: Run) -> None:
        """Before the first step, also of a resumed run. `load_state_dict` comes after it."""

    def step(self, step: int, loss: Tensor | None) -> None:
        """After optimiser step `step`, counted from 1. The loss is None if it does not compare with the others."""

    def end(self, kept_step: int) -> None:
        """Training went well, and the model has the weights of `kept_step`. Its adapters are not yet merged."""

    def detach(self) -> None:
        """Take any hooks out of the model. This follows `end`, and also a run that failed."""

    def finish(self) -> None:
        """Last of all, on `run.model` as it will be saved."""

    def state_dict(self) -> dict[str, Any]:
        """JSON data or tensors. All methods' entries share one mapping, so begin a key with the method's name."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a state. It may be of a run without this method."""

    def result(self) -> Result | None:
        """What was done so far. None if there is nothing to say."""
