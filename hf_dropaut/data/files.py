"""Users' files as data sets whose rows remember where they came from.

Every cell of a text file is read as text, so that a review which reads "NA" stays a review.
"""

import csv
import glob
import hashlib
import itertools
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from datasets import Dataset, Features, Value
from datasets.exceptions import DatasetGenerationError
from pyarrow import ArrowException

from ..errors import DropAutError

ROW = "__row__"
MAX_TEXT_CHARACTERS = 1_000_000
IMAGE_SUFFIXES = (".avif", ".bmp", ".gif", ".heic", ".jfif", ".jpeg", ".jpg", ".png", ".ppm", ".tif", ".tiff", ".webp")
TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".json", ".parquet")
_DELIMITERS = ",;\t"

Rows = Iterator[dict[str, Any]]


@dataclass(frozen=True)
class Table:
    """A data set and the name to blame in errors. Paths in its cells are relative to `folder`."""

    rows: Dataset
    origin: str
    folder: Path = Path()

    def where(self, index: int) -> str:
        """A row as its author sees it: in a spreadsheet, the header is row 1."""
        return f"{self.origin}, row {self.rows[index][ROW] if ROW in self.rows.column_names else index + 1}"

    def values(self, column: str) -> Iterator[Any]:
        for batch in self.rows.select_columns([column]).iter(1000):
            yield from batch[column]


def read_table(path: Path, encoding: str) -> Table:
    suffix = path.suffix.lower()
    if not path.exists():
        raise DropAutError(f"{path} does not exist. Check the path.")
    if path.is_dir():
        return Table(_cached(_image_rows, ["image", "label"], _class_folders(path)), str(path))
    if suffix not in TABLE_SUFFIXES:
        raise DropAutError(f"{path}: cannot read {suffix or 'such'} files. Save it as CSV, TSV, JSON Lines or Parquet.")
    try:
        if suffix == ".parquet":
            rows = Dataset.from_parquet(glob.escape(str(path)))
        elif suffix in (".csv", ".tsv"):
            rows = _cached(_delimited_rows, list(_header(path, encoding)[2].values()), path, encoding, _stamp(path))
        else:
            columns = list({key: None for row in _json_rows(path, encoding) for key in row if key != ROW})
            rows = _cached(_json_rows, columns, path, encoding, _stamp(path))
    except UnicodeError as error:
        raise DropAutError(
            f"{path} is not in the encoding {encoding.removesuffix('-sig')} ({error}). "
            "Save it as UTF-8, or name its encoding, as in --file_encoding cp1252."
        ) from None
    except (ArrowException, DatasetGenerationError) as error:
        raise DropAutError(f"{path} cannot be read ({error.__cause__ or error}). Export it again.") from None
    return Table(rows, str(path), path.parent)


def _stamp(path: Path) -> str:
    """Part of the cache key, so that an edited file is read again."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _cached(reader: Callable[..., Rows], columns: list[str], *key: Any) -> Dataset:
    """Stream `reader(*key)` into the `datasets` cache, from where it is memory-mapped."""
    if next(reader(*key), None) is None:
        raise DropAutError(f"{key[0]} has no data rows.")
    features = Features({**dict.fromkeys(columns, Value("string")), ROW: Value("int64")})
    try:
        return Dataset.from_generator(lambda: reader(*key), features=features)
    except DatasetGenerationError as error:
        raise error.__cause__ if isinstance(error.__cause__, DropAutError | UnicodeError) else error from None


def _records(path: Path, encoding: str, delimiter: str, *, strict: bool = True) -> Iterator[tuple[int, list[str]]]:
    """The rows that are not blank, with their numbers."""
    csv.field_size_limit(MAX_TEXT_CHARACTERS)
    number = 0
    with path.open(encoding=encoding) as file:
        try:
            for number, cells in enumerate(
                csv.reader(file, delimiter=delimiter, strict=strict, skipinitialspace=True), 1
            ):
                if any(map(str.strip, cells)):
                    yield number, cells
        except csv.Error as error:
            too_long = "limit" in str(error)
            cause = (
                f"a cell is over the limit of {MAX_TEXT_CHARACTERS:,} characters"
                if too_long
                else f"bad quoting ({error})"
            )
            raise DropAutError(
                f"{path}, row {number + 1}: {cause}. "
                + (
                    "Shorten it, or close its quote."
                    if too_long
                    else 'Put the cell in quotes, and write each " in it as "".'
                )
            ) from None


def _header(path: Path, encoding: str) -> tuple[str, int, dict[int, str]]:
    """The delimiter (the one that splits the header most), the header's row number, and its names by position."""

    def first_rows(delimiter: str) -> list[tuple[int, list[str]]]:
        rows = itertools.islice(_records(path, encoding, delimiter, strict=False), 4)
        return [(number, cells) for number, cells in rows if not (number == 1 and cells[0].startswith("sep="))]

    def filled(cells: list[str]) -> int:
        return sum(map(bool, map(str.strip, cells)))

    def names_a_label(cells: list[str]) -> bool:
        return len(cells) > 1 and "label" in (cell.strip().casefold() for cell in cells)

    starts = {delimiter: rows for delimiter in _DELIMITERS if (rows := first_rows(delimiter))}
    if len(starts) < len(_DELIMITERS):
        raise DropAutError(f"{path} is empty.")
    delimiter = max(starts, key=lambda candidate: filled(starts[candidate][0][1]))
    number, cells = starts[delimiter][0]
    below = [row for rows in starts.values() for _, row in rows[1:]]
    header_is_below = any(map(names_a_label, below)) and not names_a_label(cells)
    if header_is_below or (filled(cells) == 1 and any(filled(row) > 1 for row in below)):
        raise DropAutError(
            f"{path}, row {number}: {cells[0].strip(_DELIMITERS)[:60]!r} looks like a title, not a header. Delete the "
            "rows above the column names, and separate columns by commas, semicolons or tabs."
        )
    names = {position: cell.strip() for position, cell in enumerate(cells) if cell.strip()}
    if len({name.casefold() for name in names.values()}) < len(names):
        raise DropAutError(f"{path}, row {number}: two columns have the same name. Rename one.")
    return delimiter, number, names


def _delimited_rows(path: Path, encoding: str, stamp: str = "") -> Rows:
    delimiter, header, names = _header(path, encoding)
    for number, cells in _records(path, encoding, delimiter):
        if number <= header:
            continue
        if any(map(str.strip, cells[max(names) + 1 :])):
            raise DropAutError(
                f"{path}, row {number}: it has more cells than the header in row {header}. "
                f"Put text that contains {delimiter!r} in quotes, and delete any title row above the header."
            )
        yield {name: cells[i] if i < len(cells) else None for i, name in names.items()} | {ROW: number}


def _json_rows(path: Path, encoding: str, stamp: str = "") -> Rows:
    with path.open(encoding=encoding) as file:
        for number, line in enumerate(file, 1):
            if not line.strip():
                continue
            try:
                row = json.loads(line)
            except json.JSONDecodeError:
                row = None
            if not isinstance(row, dict):
                raise DropAutError(f"{path}, row {number}: this is not a JSON object. Write one whole object per line.")
            yield {key: v if isinstance(v, str | None) else json.dumps(v) for key, v in row.items()} | {ROW: number}


def visible(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not path.name.startswith((".", "__MACOSX")))


def _class_folders(root: Path) -> tuple[tuple[str, str, int], ...]:
    """Each image with its class and its modification time, which is part of the cache key."""
    images = []
    for folder in visible(root):
        if folder.suffix.lower() in IMAGE_SUFFIXES and folder.is_file():
            raise DropAutError(f"{folder} lies outside the class folders. Move it into the folder of its class.")
        for path in sorted(folder.rglob("*")) if folder.is_dir() else ():
            is_hidden = any(part.startswith(".") for part in path.relative_to(root).parts)
            if path.suffix.lower() in IMAGE_SUFFIXES and not is_hidden and path.is_file():
                images.append((str(path.absolute()), folder.name, path.stat().st_mtime_ns))
    if not images:
        raise DropAutError(f"{root} holds no images. Use one folder for each class, as in {root / 'cat' / '1.jpg'}.")
    return tuple(images)


def _image_rows(images: tuple[tuple[str, str, int], ...]) -> Rows:
    for number, (path, label, _) in enumerate(images, 1):
        yield {"image": path, "label": label, ROW: number}
