"""`Run`: all that a method may ask of a training run, whichever loop trains it."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor, nn

from ..batches import held_out_pass

Metrics = dict[str, Any]


class UnavailableError(Exception):
    """The run cannot give what was asked of it. The message is the reason, as a phrase for a user."""


@dataclass(frozen=True)
class HeldOut:
    """Where a run's held-out data come from."""

    rows: int | None  # None if they cannot be counted
    origin: str | None  # the argument or the split that holds them. None if they were set aside from the training set.
    copies: int = 0  # further rows there that are not used, since they are also training rows

    def __str__(self) -> str:
        examples = "the batches" if self.rows is None else f"{self.rows:,} held-out examples"
        origin = self.origin or "the training set, which are set aside and not trained on"
        copies = f", without {self.copies:,} that are also training rows" if self.copies else ""
        return f"The run uses {examples} from {origin}{copies}. Scores on them are validation figures, not a test."


class Run(Protocol):
    """One training run. Read its batches, and run the model on them, only inside `held_out_pass`."""

    model: nn.Module
    total_steps: int  # of the optimiser
    steps_per_pass: int | None  # until examples repeat. None if that has to be read from the model's inputs.
    held_out: HeldOut | None
    is_pretrained: bool
    is_resumed: bool = False
    batches_per_step: int = 1  # in each process
    has_reference: bool = False  # passes without gradients are those of a reference model, as under DPO
    is_sharded: bool = False  # by FSDP or DeepSpeed
    ends_on_checkpoint: bool = False  # the user has asked for the weights of the best checkpoint
    optimizer_swaps_weights: bool = False  # it has other weights for evaluation, as a schedule-free one does

    def held_out_pass(self) -> AbstractContextManager[None]:
        return held_out_pass(self.model)

    def loss(self, batch: Any) -> float | Tensor:
        """The user's own loss of one batch."""

    def in_label_units(self, outputs: Tensor) -> Tensor:
        """A regressor's outputs, where the run trains it on standardised targets."""
        return outputs

    def held_out_loss(self, number: int) -> float | Tensor:
        """This process's loss on as many whole held-out batches as make one step. Each `number` gives others."""

    def held_out_batches(self) -> Iterable[Any]:
        """This process's share of the held-out rows, once and on the model's device. A batch may be short."""

    def training_batches(self, share: float, most: int) -> Iterable[Any]:
        """This process's part of a sample of the training set. It may raise `UnavailableError`.

        The sample has `share` of the rows that the run trains on, counted with their repeats, and at most `most`.
        """

    def metrics_with(self, change: Callable[[Tensor], Tensor]) -> tuple[Metrics, Metrics]:
        """The user's own metrics on the held-out rows: of the logits as they are, and after `change`."""
        return {}, {}
