"""Progress bars for the stages that are slow only on large data."""

from collections.abc import Iterable, Iterator
from typing import TypeVar

from tqdm.auto import tqdm

Item = TypeVar("Item")
_QUIET_SECONDS = 2


def with_progress(items: Iterable[Item], stage: str, total: int | None = None, unit: str = "row") -> Iterator[Item]:
    """The items, with a bar that appears once the stage has taken a moment, and goes when it ends."""
    yield from tqdm(items, stage, total, unit=unit, leave=False, delay=_QUIET_SECONDS)
