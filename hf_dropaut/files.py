"""Writing a file so that it is either whole or as it was."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def atomic_write(target: Path) -> Iterator[Path]:
    """Give a path to write to. That file replaces `target` when the block ends, or is removed if the block fails."""
    draft = target.with_name(f".{target.name}.partial")
    try:
        yield draft
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
