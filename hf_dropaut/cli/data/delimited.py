"""Tables with commas, semicolons or tabs between their cells."""

import csv
import itertools
import warnings
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

from hf_dropaut.errors import DropAutError

from .headers import named_rows
from .records import MAX_TEXT_CHARACTERS, ROW, FileOptions, Records, Rows, filled, format_of, open_text

_FIRST_ROWS = 4  # by which the delimiter is chosen
_RARITY = {",": 1, ";": 2, "\t": 3}
_LABEL_CHARACTERS = 30
_LABELS_KEPT = 1000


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
    return _noting_joined_rows(path, named_rows(path, records, options, below), delimiter)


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
    with open_text(path, encoding) as file:
        quoting = csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE
        try:
            reader = csv.reader(file, delimiter=delimiter, skipinitialspace=True, strict=strict, quoting=quoting)  # type: ignore[arg-type]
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


def _noting_joined_rows(path: Path, rows: Rows, delimiter: str) -> Rows:
    """Two stray quotes make one valid cell of the rows between them, whose lines then hold other rows' labels."""
    labels = set[str]()
    for row in rows:
        cells = [cell for cell in row.values() if isinstance(cell, str)]
        if len(labels) < _LABELS_KEPT:
            labels.update(cell for cell in cells if 0 < len(cell) < _LABEL_CHARACTERS)
        for lines in (cell.split("\n") for cell in cells if "\n" in cell and len(cells) > 1):
            if any(edge <= labels for edge in _edges(lines, delimiter)):
                warnings.warn(
                    f"{path}, row {row[ROW]}: a quote joins {len(lines)} lines that look like rows into one cell. "
                    'If they are rows, put cells that contain " in quotes, and write each " in them as "".',
                    stacklevel=2,
                )
                yield row
                yield from rows
                return
        yield row


def _edges(lines: list[str], delimiter: str) -> Iterator[set[str]]:
    """What would be the last and the first cells of these lines, if they were rows."""
    for inner, side in ((lines[:-1], -1), (lines[1:], 0)):
        if all(delimiter in line for line in inner):
            yield {line.split(delimiter)[side].strip() for line in inner}
