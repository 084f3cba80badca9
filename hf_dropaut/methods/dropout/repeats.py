"""Finding the end of the first pass from the model's inputs, where nobody has said how long a pass is."""

from collections.abc import Mapping
from contextlib import ExitStack
from statistics import median
from typing import Any

import torch
from torch import Tensor, nn

from ...sites.families import entry_modules
from ...sites.transient_hooks import left_out_of_copies

WATCHED_ROWS = 256
RETURNED_SHARE = 0.25  # of them. Fewer may be copies within the data.
_MOST_VALUES = 4096  # of one row that go into its checksum


def checksums(rows: Tensor) -> Tensor:
    """One whole number for each row, computed on its device. The amount of padding in a text does not count."""
    rows = rows.reshape(len(rows), -1)
    if not rows.is_floating_point():
        before, after = rows[:, :-1].long(), rows[:, 1:].long()
        pairs = (before * 1_000_003 + after) % 2_147_483_647
        return (pairs * pairs % 2_147_483_629 * (before != after)).sum(1) + (rows.amax(1) << 40)
    values = rows[:, :: 1 + rows.shape[1] // _MOST_VALUES].float().contiguous().view(torch.int32)
    return (values * torch.arange(1, 2 * values.shape[1], 2, device=rows.device) ** 2).sum(1)


class RepeatWatcher:
    """Notes the first rows that the model trains on, and the step at which each comes again."""

    def __init__(self, model: nn.Module) -> None:
        self._first_seen: dict[int, int] = {}  # steps, by checksum
        self._returned: dict[int, int] = {}
        self._unread: list[tuple[int, Tensor]] = []
        self._this_step: list[Tensor] = []
        self._compiled_rows: Tensor | None = None
        self._cleanup = ExitStack()
        for entry in entry_modules(model):
            self._cleanup.enter_context(left_out_of_copies(entry, entry.register_forward_pre_hook(self._note)))

    @property
    def has_seen_rows(self) -> bool:
        return bool(self._first_seen or self._unread)

    def end_step(self, step: int) -> None:
        if self._compiled_rows is not None:
            self._this_step.append(checksums(self._compiled_rows))
            self._compiled_rows = None
        self._unread += [(step, sums) for sums in self._this_step]
        self._this_step = []

    def steps_per_pass(self, processes: int) -> int | None:
        """The length of the first pass, once enough rows are back. A row may come back in another process."""
        self._read()
        steps = sorted(self._returned.values())
        if not steps or len(steps) < RETURNED_SHARE * len(self._first_seen) / processes:
            return None
        # Shuffled rows come back evenly from the start of the second pass. Copies may come before it.
        return max(steps[0], round(2 * median(steps) - steps[-1])) - 1

    def state_dict(self) -> dict[str, Any]:
        self._read()
        return {"rows": [[str(key), step, self._returned.get(key)] for key, step in self._first_seen.items()]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._first_seen = {int(key): step for key, step, _ in state["rows"]}
        self._returned = {int(key): step for key, _, step in state["rows"] if step is not None}

    def close(self) -> None:
        self._cleanup.close()

    def _note(self, entry: nn.Module, args: tuple[Any, ...]) -> None:
        rows = args[0] if args else None
        if not (entry.training and isinstance(rows, Tensor) and rows.ndim > 1 and rows.numel()):
            return
        if torch.compiler.is_compiling():  # a list that grows would recompile the model
            self._compiled_rows = rows.detach()
        elif not (rows.is_sparse or rows.is_nested or rows.is_meta):
            self._this_step.append(checksums(rows.detach()))

    def _read(self) -> None:
        for step, sums in self._unread:
            for key in sums.tolist():
                if self._first_seen.get(key, step) < step:
                    self._returned.setdefault(key, step)
                elif len(self._first_seen) < WATCHED_ROWS:
                    self._first_seen[key] = step
        self._unread = []
