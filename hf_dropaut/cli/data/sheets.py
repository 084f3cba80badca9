"""Excel workbooks."""

import itertools
import re
import warnings
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

from hf_dropaut.errors import DropAutError, first_few

from .headers import named_rows
from .names import key_of
from .records import FileOptions, Records, Rows, filled

_DECIMALS = re.compile(r"0\.(0+)")


def read_sheet(path: Path, options: FileOptions) -> Rows:
    with closing(_open(path)) as book:
        title, *others = _candidates(path, book, options)
        if others:
            warnings.warn(
                f"{path}: only the sheet {title!r} is read, and not {first_few(list(map(repr, others)), 5)}. "
                "Choose with --sheet.",
                stacklevel=2,
            )
        records = partial(_records, book[title])
        yield from named_rows(path, records, options, [cells for _, cells in itertools.islice(records(), 1, 4)])


def possible_sheets(path: Path, options: FileOptions) -> list[str]:
    with closing(_open(path)) as book:
        return _candidates(path, book, options)


def _open(path: Path) -> Any:
    from openpyxl import load_workbook

    return load_workbook(path, read_only=True, data_only=True)


def _candidates(path: Path, book: Any, options: FileOptions) -> list[str]:
    """The sheet that is named, or those that have the wanted columns, or all that have data."""
    headers = {sheet.title: first[1] for sheet in book.worksheets if (first := next(_records(sheet), None))}
    if not headers:
        raise DropAutError(f"{path} is empty.")
    if options.sheet is None:
        wanted = set(map(key_of, options.columns))
        return [title for title, cells in headers.items() if wanted <= set(map(key_of, cells))] or list(headers)
    named = [title for title in headers if title.casefold() == options.sheet.casefold()]
    if not named:
        titles = first_few(list(map(repr, headers)), 10)
        raise DropAutError(f"{path} has no sheet {options.sheet!r} with data. Give --sheet one of {titles}.")
    return named


def _records(sheet: Any) -> Records:
    sheet.reset_dimensions()  # some programs state them wrongly
    rows = enumerate(sheet.iter_rows(min_row=1), 1)
    return ((number, cells) for number, row in rows if filled(cells := list(map(_shown, row))))


def _shown(cell: Any) -> str:
    """With the zeros that its format adds, as in 007 and 1.10."""
    if type(cell.value) is int and set(cell.number_format) == {"0"}:
        return str(cell.value).zfill(len(cell.number_format))
    if type(cell.value) is float and (decimals := _DECIMALS.fullmatch(cell.number_format)):
        padded = f"{cell.value:.{len(decimals[1])}f}"
        if float(padded) == cell.value:
            return padded
    return "" if cell.value is None else str(cell.value)
