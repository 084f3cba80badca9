"""The head start: a pretrained model's new head begins as a linear probe of a sample of the training set."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from ...errors import brief
from ...heads.sample import MAX_ROWS
from ..base import Method
from ..run import Run, UnavailableError
from .start import HeadStart, start_head, why_not_start_head

SHARE_OF_RUN = 0.2  # of the rows that a run trains on, with their repeats. Reading them adds about 6% to its time.


class StartHead(Method):
    name = "head_start"

    def applies(self, run: Run) -> bool:
        return self.options.head_start and run.is_pretrained

    def begin(self, run: Run) -> None:
        self._result = None if run.is_resumed or why_not_start_head(run.model) else _start(run)

    def state_dict(self) -> dict[str, Any]:
        return {} if self._result is None else {self.name: asdict(self._result)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._result = HeadStart(**state[self.name]) if self.name in state else None

    def result(self) -> HeadStart | None:
        return self._result


def _start(run: Run) -> HeadStart:
    if run.is_sharded:
        return HeadStart(reason="FSDP and DeepSpeed train their own copy of the weights")
    try:
        with run.held_out_pass():
            batches = run.training_batches(SHARE_OF_RUN, MAX_ROWS)
            return start_head(run.model, batches, loss_fn=lambda _, batch: run.loss(batch))
    except UnavailableError as error:
        return HeadStart(reason=str(error))
    except Exception as error:  # rows that only the user's own loader or loss can read must not cost them the run
        return HeadStart(reason=f"the training rows could not be read ({type(error).__name__}: {brief(error, 120)})")
