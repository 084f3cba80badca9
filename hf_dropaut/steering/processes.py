"""What the processes of one run do together."""

from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import Tensor, distributed

Value = TypeVar("Value")


def count() -> int:
    return distributed.get_world_size() if distributed.is_available() and distributed.is_initialized() else 1


def averaged(values: Sequence[float | Tensor], device: torch.device) -> list[float]:
    """The mean of each value over the processes. This waits for the device once."""
    if not values:
        return []
    stacked = torch.stack([torch.as_tensor(value).to(device, torch.float32).mean() for value in values])
    if count() > 1:
        distributed.all_reduce(stacked.div_(count()))
    return stacked.tolist()


def of_the_first(value: Value) -> Value:
    """The first process's value, in every process."""
    values = [value]
    if count() > 1:
        distributed.broadcast_object_list(values)
    return values[0]


def say(line: str) -> None:
    """Print a line, in the first process alone."""
    if count() == 1 or distributed.get_rank() == 0:
        print(f"hf_dropaut: {line}", flush=True)
