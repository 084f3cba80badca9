"""Timing side by side, for the benchmark scripts. Run them on an otherwise idle machine."""

import random
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from greenlet import getcurrent, greenlet

DEVICE = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
Pause = Callable[[], Any]


def seconds(job: Callable[[], Any]) -> float:
    wait = torch.accelerator.synchronize if DEVICE.type != "cpu" else lambda: None
    wait()
    start = time.perf_counter()
    job()
    wait()
    return time.perf_counter() - start


def taking_turns(jobs: Sequence[Callable[[Pause], Any]]) -> list[float]:
    """Each job's whole time. One runs at a time, up to its next pause, so a machine's slow spells fall on all alike.

    Threads would not do: each gets its own OpenMP pool, and the surplus of workers slows every small operation.
    """
    spent = {greenlet(job): 0.0 for job in jobs}
    pause = getcurrent().switch
    while waiting := [job for job in spent if not job.dead]:
        for job in random.sample(waiting, len(waiting)):
            spent[job] += seconds(partial(job.switch, pause))
    return list(spent.values())


def ratios(rounds: Sequence[Sequence[float]]) -> list[str]:
    """The first job's median time, then each other's ratio to it in the same round: median, lowest and highest."""
    stock, *others = zip(*rounds, strict=True)
    cells = [f"{1000 * statistics.median(stock):,.0f} ms"]
    for times in others:
        found = [ours / theirs for ours, theirs in zip(times, stock, strict=True)]
        cells.append(f"{statistics.median(found):.2f} ({min(found):.2f} to {max(found):.2f})")
    return cells


def print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)
