"""What the readers of all formats share."""

import gzip
import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from hf_dropaut.errors import DropAutError

ROW = "__row__"  # the number of a row as its author sees it
MAX_TEXT_CHARACTERS = 1_000_000
MAX_LINE_CHARACTERS = 16_000_000  # room for two such texts, with every character escaped

Rows = Iterator[dict[str, Any]]
Records = Iterator[tuple[int, list[str]]]  # each row's number and cells


@dataclass(frozen=True)
class FileOptions:
    """How to read a file. None leaves a question to the file itself."""

    encoding: str = "utf-8-sig"
    header: bool | None = None  # whether a table's first row names its columns
    sheet: str | None = None
    txt_format: str | None = None  # what a text file holds: lines, table or conll
    columns: tuple[str, ...] = ()  # those that are looked for, by which a header and a sheet can be told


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


@contextmanager
def open_lines(path: Path, encoding: str) -> Iterator[Iterator[str]]:
    """The lines of a file. One that is too long is refused before it is all in memory."""

    def lines(file: IO[str]) -> Iterator[str]:
        for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_CHARACTERS), ""), 1):
            if len(line) == MAX_LINE_CHARACTERS:
                raise DropAutError(
                    f"{path}, row {number}: the line is over the limit of {MAX_LINE_CHARACTERS:,} characters, "
                    f"and a text may have {MAX_TEXT_CHARACTERS:,}. Shorten it."
                )
            yield line

    with open_text(path, encoding) as file:
        yield lines(file)


def first_lines(path: Path, encoding: str, count: int = 2000) -> list[str]:
    """Enough of a file to show its layout."""
    with open_lines(path, encoding) as lines:
        return [line[:2000] for line in itertools.islice(lines, count)]


def check_length(text: str) -> None:
    if len(text) > MAX_TEXT_CHARACTERS:
        raise DropAutError(f"the text is over the limit of {MAX_TEXT_CHARACTERS:,} characters. Shorten it.")


def filled(cells: list[str]) -> int:
    return sum(map(bool, map(str.strip, cells)))
