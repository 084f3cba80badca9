"""Timing side by side, for the benchmark scripts. Run them on an otherwise idle machine."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch

DEVICE = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def seconds(job: Callable[[], Any]) -> float:
    wait = torch.accelerator.synchronize if DEVICE.type != "cpu" else lambda: None
    wait()
    start = time.perf_counter()
    job()
    wait()
    return time.perf_counter() - start


def ratios(jobs: Mapping[str, Callable[[], float]], rounds: int) -> list[str]:
    """The first job's median time, then each other's ratio to it in the same round: median, lowest and highest.

    A job returns its own time. The order rotates from round to round.
    """
    names, times = list(jobs), {name: list[float]() for name in jobs}
    for turn in range(rounds):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            times[name].append(jobs[name]())
    cells = [f"{1000 * statistics.median(times[names[0]]):,.0f} ms"]
    for name in names[1:]:
        found = [ours / stock for ours, stock in zip(times[name], times[names[0]], strict=True)]
        cells.append(f"{statistics.median(found):.2f} ({min(found):.2f} to {max(found):.2f})")
    return cells


def print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)
