"""The rows of a file, one at a time, each with the number that its author sees.

Every cell of a text file is read as text, so that a review which reads "NA" stays a review.
"""

import csv
import gzip
import itertools
import json
import warnings
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import IO, Any
from zipfile import BadZipFile

from pyarrow import ArrowException, parquet

from hf_dropaut.errors import DropAutError, brief

ROW = "__row__"
MAX_TEXT_CHARACTERS = 1_000_000
TEXT_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".json", ".txt")  # each may be gzipped
TABLE_SUFFIXES = (*TEXT_SUFFIXES, ".xlsx", ".parquet")
_DELIMITERS = ",;\t"

Rows = Iterator[dict[str, Any]]
Records = Iterator[tuple[int, list[str]]]


def format_of(path: Path) -> str:
    """The suffix, seen through .gz."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_rows(path: Path, encoding: str) -> Rows:
    readers = {".csv": _delimited, ".tsv": _delimited, ".txt": _lines, ".xlsx": _sheet, ".parquet": _parquet}
    if format_of(path) not in TABLE_SUFFIXES:
        raise DropAutError(
            f"{path}: cannot read {path.suffix or 'such'} files. Save it as CSV, TSV, XLSX, JSON, text or Parquet."
        )
    try:
        yield from readers.get(format_of(path), _json)(path, encoding)
    except UnicodeError as error:
        raise DropAutError(
            f"{path} is not in the encoding {encoding.removesuffix('-sig')} ({brief(error)}). "
            "Save it as UTF-8, or name its encoding, as in --file_encoding cp1252 or utf-16-le."
        ) from None
    except (ArrowException, BadZipFile, EOFError, KeyError, gzip.BadGzipFile) as error:
        raise DropAutError(f"{path} cannot be read ({brief(error)}). Export it again.") from None


@contextmanager
def _text(path: Path, encoding: str) -> Iterator[IO[str]]:
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    with opener(path, "rt", encoding=encoding) as file:
        if "\0" in file.read(16):
            raise UnicodeError("it has zero bytes, as UTF-16 does")
        file.seek(0)
        yield file


def _parquet(path: Path, encoding: str) -> Rows:
    batches = parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False).iter_batches(256)
    for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
        yield row | {ROW: number}


def _json(path: Path, encoding: str) -> Rows:
    """One object on each line, or one array of objects."""
    with _text(path, encoding) as file:
        is_array = file.read(4096).lstrip().startswith("[")
        file.seek(0)
        try:
            items: Iterable[Any] = json.load(file) if is_array else file
        except json.JSONDecodeError as error:
            raise DropAutError(
                f"{path}, line {error.lineno}: this is not a JSON array ({error.msg}). Export it again."
            ) from None
        for number, item in enumerate(items, 1):
            if not is_array and not item.strip():
                continue
            try:
                row = item if is_array else json.loads(item)
            except json.JSONDecodeError:
                row = None
            if not isinstance(row, dict):
                raise DropAutError(
                    f"{path}, row {number}: this is not a JSON object. "
                    "Write one whole object per line, or an array of them."
                )
            yield row | {ROW: number}


def _lines(path: Path, encoding: str) -> Rows:
    """A text on each line. Spreadsheets also give this suffix to tab-separated tables, which their header shows."""
    with _text(path, encoding) as file:
        lines = ((number, line.strip()) for number, line in enumerate(file, 1) if line.strip())
        first = list(itertools.islice(lines, 1))
        header = [cell.strip('" ').casefold() for _, line in first for cell in line.split("\t")]
        if len(header) > 1 and {"text", "label", "labels"}.intersection(header):
            yield from _delimited(path, encoding)
        else:
            yield from ({"text": line, ROW: number} for number, line in itertools.chain(first, lines))


def _sheet(path: Path, encoding: str) -> Rows:
    from openpyxl import load_workbook

    def records(sheet: Any) -> Records:
        sheet.reset_dimensions()  # some programs state them wrongly
        rows = enumerate(sheet.iter_rows(min_row=1), 1)
        return ((number, cells) for number, row in rows if _filled(cells := list(map(_shown, row))))

    with closing(load_workbook(path, read_only=True, data_only=True)) as book:
        sheets = [sheet for sheet in book.worksheets if next(records(sheet), None)]
        if not sheets:
            raise DropAutError(f"{path} is empty.")
        if len(sheets) > 1:
            warnings.warn(f"{path}: only the sheet {sheets[0].title!r} is read, of {len(sheets)}.", stacklevel=2)
        start = list(itertools.islice(records(sheets[0]), 4))
        yield from _named(path, records(sheets[0]), start[0][0], _names(path, start[0], [row for _, row in start[1:]]))


def _shown(cell: Any) -> str:
    """With the leading zeros that its format adds."""
    if type(cell.value) is int and set(cell.number_format) == {"0"}:
        return str(cell.value).zfill(len(cell.number_format))
    return "" if cell.value is None else str(cell.value)


def _delimited(path: Path, encoding: str) -> Rows:
    def first_rows(delimiter: str) -> list[tuple[int, list[str]]]:
        rows = itertools.islice(_records(path, encoding, delimiter, strict=False), 4)
        return [(number, cells) for number, cells in rows if not (number == 1 and cells[0].startswith("sep="))]

    starts = {delimiter: rows for delimiter in _DELIMITERS if (rows := first_rows(delimiter))}
    if len(starts) < len(_DELIMITERS):
        raise DropAutError(f"{path} is empty.")
    delimiter = max(
        starts, key=lambda candidate: _filled(starts[candidate][0][1])
    )  # the one that splits the header most
    header = starts[delimiter][0]
    names = _names(path, header, [row for rows in starts.values() for _, row in rows[1:]])
    quoting = (
        csv.QUOTE_NONE if delimiter == "\t" and _is_unquoted(path, encoding, len(header[1])) else csv.QUOTE_MINIMAL
    )
    records = _records(path, encoding, delimiter, quoting=quoting)
    yield from _named(path, _without_swallowed_rows(path, records, delimiter), header[0], names)


def _records(
    path: Path, encoding: str, delimiter: str, *, strict: bool = True, quoting: Any = csv.QUOTE_MINIMAL
) -> Records:
    """The rows that are not blank."""
    csv.field_size_limit(MAX_TEXT_CHARACTERS)
    number = 0
    with _text(path, encoding) as file:
        try:
            reader = csv.reader(file, delimiter=delimiter, skipinitialspace=True, strict=strict, quoting=quoting)
            for number, cells in enumerate(reader, 1):
                if _filled(cells):
                    yield number, cells
        except csv.Error as error:
            if "limit" in str(error):
                cause = (
                    f"a cell is over the limit of {MAX_TEXT_CHARACTERS:,} characters. Shorten it, or close its quote."
                )
            else:
                cause = f'bad quoting ({error}). Put the cell in quotes, and write each " in it as "".'
            raise DropAutError(f"{path}, row {number + 1}: {cause}") from None


def _is_unquoted(path: Path, encoding: str, width: int) -> bool:
    """Many programs write TSV with no quoting. Then each line is a whole row, which reading quotes would undo."""
    try:
        if not any("\n" in cell for _, cells in _records(path, encoding, "\t") for cell in cells):
            return False
    except DropAutError:
        pass
    return all(len(cells) == width for _, cells in _records(path, encoding, "\t", quoting=csv.QUOTE_NONE))


def _without_swallowed_rows(path: Path, records: Records, delimiter: str) -> Records:
    """A stray quote joins rows into one cell, whose lines then begin or end with other rows' labels."""
    short: set[str] = set()
    for number, cells in records:
        if len(short) < 1000:
            short.update(cell for cell in cells if 0 < len(cell) < 30)
        for lines in (cell.split("\n") for cell in cells if "\n" in cell and len(cells) > 1):
            ends = all(delimiter in line and line.rpartition(delimiter)[2].strip() in short for line in lines[:-1][:1])
            starts = all(delimiter in line and line.partition(delimiter)[0].strip() in short for line in lines[1:][-1:])
            is_table = all(delimiter in line or not line for line in (lines[:-1] if ends else lines[1:]))
            if is_table and (ends or starts or (len(lines) > 2 and _has_repeated_edge(lines[1:-1], delimiter))):
                raise DropAutError(
                    f"{path}, row {number}: a quote joins {len(lines)} lines that look like rows into one cell. "
                    'Put cells that contain " in quotes, and write each " in them as "".'
                )
        yield number, cells


def _has_repeated_edge(lines: list[str], delimiter: str) -> bool:
    edges = ({line.split(delimiter)[side].strip() for line in lines} - {""} for side in (0, -1))
    return len(lines) >= 4 and any(0 < len(edge) <= len(lines) / 2 and max(map(len, edge)) < 30 for edge in edges)


def _filled(cells: list[str]) -> int:
    return sum(map(bool, map(str.strip, cells)))


def _names(path: Path, header: tuple[int, list[str]], below: list[list[str]]) -> dict[int, str]:
    """The columns' names, by position."""

    def names_a_label(cells: list[str]) -> bool:
        return len(cells) > 1 and "label" in (cell.strip().casefold() for cell in cells)

    number, cells = header
    is_one_column = _filled(cells) == 1 and cells[0].strip().casefold() == "text"
    header_is_below = any(map(names_a_label, below)) and not names_a_label(cells)
    if header_is_below or (_filled(cells) == 1 and not is_one_column and any(_filled(row) > 1 for row in below)):
        raise DropAutError(
            f"{path}, row {number}: {cells[0].strip(_DELIMITERS)[:60]!r} looks like a title, not a header. Delete the "
            "rows above the column names, and separate columns by commas, semicolons or tabs."
        )
    names = {position: cell.strip() for position, cell in enumerate(cells) if cell.strip()}
    if len({name.casefold() for name in names.values()}) < len(names):
        raise DropAutError(f"{path}, row {number}: two columns have the same name. Rename one.")
    return names


def _named(path: Path, records: Records, header: int, names: dict[int, str]) -> Rows:
    for number, cells in records:
        if number <= header:
            continue
        if _filled(cells[max(names) + 1 :]):
            raise DropAutError(
                f"{path}, row {number}: it has more cells than the header in row {header}. "
                "Put text that contains the separator in quotes, and delete any title row above the header."
            )
        yield {name: cells[i] if i < len(cells) else None for i, name in names.items()} | {ROW: number}
