"""Tables with commas, semicolons or tabs between their cells."""

import csv
import itertools
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

from hf_dropaut.errors import DropAutError

from .headers import named_rows
from .records import MAX_TEXT_CHARACTERS, ROW, FileOptions, Records, Rows, filled, first_lines, format_of, open_lines

_FIRST_ROWS = 4  # by which the delimiter is chosen
_RARITY = {",": 1, ";": 2, "\t": 3}
_LABEL_CHARACTERS = 30
_LABELS_KEPT = 1000  # for each column
_NUMBER = re.compile(r"-?\d+(\.\d+)?")


def read_delimited(path: Path, options: FileOptions) -> Rows:
    delimiters = ",;\t" if format_of(path) == ".csv" else "\t,;"
    starts = {delimiter: _first_rows(path, options.encoding, delimiter) for delimiter in delimiters}

    def merit(delimiter: str) -> tuple[bool, int, int]:
        """Tabs where the suffix promises them; then, of those that give equal rows, the rarest in prose."""
        rows = starts[delimiter] or [[]]
        splits = len(rows[0]) > 1
        is_promised = splits and delimiter == delimiters[0] == "\t"
        are_equal = splits and len(rows) > 1 and len(set(map(len, rows))) == 1
        return is_promised, _RARITY[delimiter] if are_equal else 0, filled(rows[0])

    delimiter = max(delimiters, key=merit)
    is_quoted = delimiter != "\t" or not _is_unquoted(path, options.encoding)
    records = partial(_records, path, options.encoding, delimiter, is_quoted=is_quoted)
    below = [row for rows in starts.values() for row in rows[1:]]
    is_spaced = any(f"{delimiter} " in line for line in first_lines(path, options.encoding, 1))
    return _refusing_joined_rows(path, named_rows(path, records, options, below), delimiter + " " * is_spaced)


def _first_rows(path: Path, encoding: str, delimiter: str) -> list[list[str]]:
    rows: list[list[str]] = []
    with suppress(DropAutError):  # the delimiter may be the wrong one
        records = _records(path, encoding, delimiter, strict=False)
        rows.extend(cells for _, cells in itertools.islice(records, _FIRST_ROWS))
    return rows


def _records(path: Path, encoding: str, delimiter: str, *, strict: bool = True, is_quoted: bool = True) -> Records:
    """The rows that are not blank. In a table of one column, "" is a row with an empty text."""
    csv.field_size_limit(MAX_TEXT_CHARACTERS)
    number = 0
    width = 0
    with open_lines(path, encoding) as lines:
        quoting = csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE
        try:
            reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict, quoting=quoting)  # type: ignore[arg-type]
            for number, cells in enumerate(reader, 1):
                is_hint = number == 1 and "".join(cells).startswith("sep=")  # Excel's
                if (filled(cells) and not is_hint) or (width == 1 and cells == [""]):
                    width = width or len(cells)
                    yield number, cells
        except csv.Error as error:
            if "limit" in str(error):
                cause = (
                    f"a cell is over the limit of {MAX_TEXT_CHARACTERS:,} characters. Shorten it, or close its quote."
                )
            else:
                cause = f'bad quoting ({error}). Put the cell in quotes, and write each " in it as "".'
            raise DropAutError(f"{path}, row {number + 1}: {cause}") from None


def _is_unquoted(path: Path, encoding: str) -> bool:
    """Many programs write TSV with no quoting. Then each line is a whole row, which reading quotes would undo."""
    with suppress(DropAutError):
        if not any("\n" in cell for _, cells in _records(path, encoding, "\t") for cell in cells):
            return False
    return len({len(cells) for _, cells in _records(path, encoding, "\t", is_quoted=False)}) == 1


def _refusing_joined_rows(path: Path, rows: Rows, separator: str) -> Rows:
    """Two stray quotes make one valid cell of the rows between them, whose lines then hold other rows' labels.

    A label may first occur further down, so the verdict waits for the end of the file.
    """
    seen: dict[str, set[str]] = defaultdict(set)
    suspects = []
    for row in rows:
        cells = {name: cell or "" for name, cell in row.items() if name != ROW}
        for name, cell in cells.items():
            if "\n" in cell:
                suspects += [(row[ROW], *edge) for edge in _edges(cell, name, list(cells), separator)]
            elif 0 < len(cell) < _LABEL_CHARACTERS and len(seen[name]) < _LABELS_KEPT:
                seen[name].add(cell)
        yield row
    for number, column, values in suspects:
        is_no_accident = len(values) > 1 or "." in values[0]  # unlike one line that ends in 1,000
        are_numbers = is_no_accident and all(map(_NUMBER.fullmatch, [*values, *seen[column]]))
        if are_numbers or seen[column].issuperset(values):
            raise DropAutError(
                f"{path}, row {number}: a quote joins {len(values) + 1} lines that look like rows into one cell. "
                'Put each cell that contains " in quotes, and write each " in it as "". '
                "If these lines really are one cell, save the table as JSON Lines or XLSX."
            )


def _edges(cell: str, name: str, names: list[str], separator: str) -> Iterator[tuple[str, list[str]]]:
    """What the last and the first column would hold, if the lines of this cell were rows."""
    lines = list(filter(str.strip, cell.split("\n")))
    for inner, side in ((lines[:-1], -1), (lines[1:], 0)):
        if inner and names[side] != name and all(separator in line for line in inner):
            values = [line.split(separator)[side].rstrip() for line in inner]
            if max(map(len, values)) < _LABEL_CHARACTERS:
                yield names[side], values
