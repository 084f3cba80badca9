"""The names of a table's columns: those in its header, or else their numbers, from 0 as in pandas."""

import itertools
import re
import warnings
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from hf_dropaut.errors import DropAutError, brief

from .names import LABEL_NAMES, USUAL_NAMES, key_of
from .records import ROW, FileOptions, Records, Rows, filled

NUMBER = re.compile(r"[-+]?[\d.,]*\d[\d.,]*")
_POSITION = re.compile(r"\d{1,3}")
_NAME = re.compile(r"(?![\u3040-\u9fff]{7})[^\W\d][\w-]{0,40}|[A-Z][\w-]*( [\w()-]+){1,2}")  # a word or a title
_ROWS_COMPARED = 1000


def are_numbered(names: Iterable[str]) -> bool:
    return all(map(_POSITION.fullmatch, names))


def named_rows(path: Path, records: Callable[[], Records], options: FileOptions, below: Sequence[list[str]]) -> Rows:
    """The rows of a table, which `records` reads from the start. `below` has readings of those just under the first."""
    number, first = next(records(), (0, []))
    if not first:
        raise DropAutError(f"{path} is empty.")
    has_header = options.header
    if has_header is None:
        _check_is_no_title(path, number, first, below, options)
        has_header = _is_header(path, first, (cells for _, cells in records()), options)
    if has_header:
        names = {position: cell.strip() for position, cell in enumerate(first) if cell.strip()}
    else:
        names = {position: str(position) for position in range(len(first))}
    if len({name.casefold() for name in names.values()}) < len(names):
        raise DropAutError(
            f"{path}, row {number}: two columns have the same name. Rename one, or pass --header no if this is data."
        )
    for row, cells in itertools.islice(records(), int(has_header), None):
        if filled(cells[max(names, default=0) + 1 :]):
            raise DropAutError(
                f"{path}, row {row}: it has more cells than row {number}. "
                "Put text that contains the separator in quotes, and delete any title row above the header."
            )
        yield {name: cells[i] if i < len(cells) else None for i, name in names.items()} | {ROW: row}


def is_name(cell: str, options: FileOptions) -> bool:
    """Whether it is a usual name for a column, or one that is looked for."""
    wanted = (key_of(name) for name in options.columns if not _POSITION.fullmatch(name))
    return key_of(cell) in USUAL_NAMES or key_of(cell) in wanted


def _is_header(path: Path, first: list[str], rows: Iterable[list[str]], options: FileOptions) -> bool:
    """A name is not among the values of its own column, and it is not a number above numbers."""
    first = [cell.strip() for cell in first]
    written = list(filter(None, first))
    if written == list(map(str, range(len(written)))):  # as pandas writes columns that have no names
        return True
    below = [[cell.strip() for cell in row] for row in itertools.islice(rows, _ROWS_COMPARED)]
    columns = list(itertools.zip_longest(first, *(row for row in below if row[: len(first)] != first), fillvalue=""))
    recurring = [top for top, *cells in columns if top and top in cells]
    above_numbers = [top for top, *cells in columns if top and all(map(NUMBER.fullmatch, filter(None, cells)))]
    are_names = all(map(_NAME.fullmatch, written))
    sure = {*map(key_of, options.columns), *itertools.chain(*LABEL_NAMES), "text"}  # "question" may be a class
    if any(is_name(cell, options) and (are_names or key_of(cell) in sure) for cell in set(first) - set(recurring)):
        return True
    if recurring or any(map(NUMBER.fullmatch, above_numbers)) or (options.columns and are_numbered(options.columns)):
        return False
    if above_numbers:
        return True
    doubt = f"{path}: cannot tell whether the first row, {brief(', '.join(written), 80)!r}, is a header."
    if not are_names:
        raise DropAutError(f"{doubt} Pass --header yes or --header no.")
    warnings.warn(f"{doubt} It is read as one, unless you pass --header no.", stacklevel=2)
    return True


def _check_is_no_title(
    path: Path, number: int, first: list[str], below: Sequence[list[str]], options: FileOptions
) -> None:
    def names_a_label(cells: list[str]) -> bool:
        return len(cells) > 1 and "label" in map(key_of, cells)

    header_is_below = any(map(names_a_label, below)) and not names_a_label(first)
    stands_alone = filled(first) == 1 and not is_name(first[0], options) and any(filled(row) > 1 for row in below)
    if header_is_below or stands_alone:
        title = first[0].strip(",;\t")
        raise DropAutError(
            f"{path}, row {number}: {title[:60]!r} looks like a title, not a header. Delete the rows above the column "
            "names, and separate columns by commas, semicolons or tabs. If it is no title, pass --header yes or no."
        )
