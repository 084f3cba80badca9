"""What the processes of one run do together."""

from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import Tensor, distributed

Value = TypeVar("Value")


def count() -> int:
    return distributed.get_world_size() if distributed.is_available() and distributed.is_initialized() else 1


def gathered(value: Value) -> list[Value]:
    """Every process's value, in every process."""
    values = [value] * count()
    if count() > 1:
        distributed.all_gather_object(values, value)
    return values


def of_the_first(value: Value) -> Value:
    """The first process's value, in every process."""
    values = [value]
    if count() > 1:
        distributed.broadcast_object_list(values)
    return values[0]


def averaged(values: Sequence[float | Tensor], device: torch.device | None = None) -> list[float]:
    """The mean of each value over the processes. This waits for the device once."""
    if not values:
        return []
    device = device or torch.as_tensor(values[0]).device
    shares = torch.stack([torch.as_tensor(value).to(device, torch.float32).mean() for value in values]) / count()
    if shares.is_cpu:  # NCCL takes no tensor from there, as that of a model which has yet to move to its GPU
        return torch.tensor(gathered(shares.tolist())).sum(0).tolist()
    if count() > 1:
        distributed.all_reduce(shares)
    return shares.tolist()


def say(line: str) -> None:
    """Print a line, in the first process alone."""
    if count() == 1 or distributed.get_rank() == 0:
        print(f"hf_dropaut: {line}", flush=True)
