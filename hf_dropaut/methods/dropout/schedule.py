"""The history of one run as the schedule of another."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ...errors import DropAutError
from .controller import Reading

Schedule = Sequence[Reading | Mapping[str, Any]]


def read_schedule(schedule: Schedule) -> list[Reading]:
    try:
        readings = [entry if isinstance(entry, Reading) else Reading(**entry) for entry in schedule]
    except TypeError:
        readings = []
    if not readings or any(reading.strength is None or not 0 <= reading.strength <= 1 for reading in readings):
        raise DropAutError("schedule must be the `history` of an earlier steered run, with one update or more.")
    return readings


def stretched(readings: Sequence[Reading], total_steps: int) -> list[Reading]:
    """The readings over a run of this length, even if theirs stopped early. One without `progress` keeps its step."""
    end = readings[-1].progress or 1.0
    return [
        reading if reading.progress is None else replace(reading, step=round(reading.progress / end * total_steps))
        for reading in readings
    ]
