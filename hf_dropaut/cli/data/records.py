"""What the readers of all formats share."""

import gzip
import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

ROW = "__row__"  # the number of a row as its author sees it
MAX_TEXT_CHARACTERS = 1_000_000

Rows = Iterator[dict[str, Any]]
Records = Iterator[tuple[int, list[str]]]  # each row's number and cells


@dataclass(frozen=True)
class FileOptions:
    """How to read a file. None leaves a question to the file itself.

    Attributes:
        header: Whether a table's first row names its columns.
        txt_format: What a text file holds: lines, table or conll.
        columns: The columns that are looked for, by which a header and a sheet can be told.
    """

    encoding: str = "utf-8-sig"
    header: bool | None = None
    sheet: str | None = None
    txt_format: str | None = None
    columns: tuple[str, ...] = ()


def format_of(path: Path) -> str:
    """The suffix, seen through .gz."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


@contextmanager
def open_text(path: Path, encoding: str) -> Iterator[IO[str]]:
    """Past any byte-order mark."""
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    with opener(path, "rt", encoding=encoding) as file:
        start = file.read(16)
        if "\0" in start:
            raise UnicodeError("it has zero bytes, as UTF-16 does")
        file.seek(0)
        file.read(start.startswith("\ufeff"))
        yield file


def first_lines(path: Path, encoding: str) -> list[str]:
    """Enough of a file to show its layout."""
    with open_text(path, encoding) as file:
        return [line[:2000] for line in itertools.islice(file, 2000)]


def filled(cells: list[str]) -> int:
    return sum(map(bool, map(str.strip, cells)))
