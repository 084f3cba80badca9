"""Excel workbooks."""

import itertools
import re
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

from hf_dropaut.errors import DropAutError, first_few

from .headers import is_name, named_rows
from .names import key_of
from .records import FileOptions, Records, Rows, filled

_DECIMALS = re.compile(r"0\.(0+)")


def read_sheet(path: Path, options: FileOptions) -> Rows:
    from openpyxl import load_workbook

    with closing(load_workbook(path, read_only=True, data_only=True)) as book:
        records = partial(_records, book[_choose_sheet(path, book, options)])
        yield from named_rows(path, records, options, [cells for _, cells in itertools.islice(records(), 1, 4)])


def _choose_sheet(path: Path, book: Any, options: FileOptions) -> str:
    """The one that is named, or that has the wanted columns, or a usual header, or any data."""
    headers = {sheet.title: first[1] for sheet in book.worksheets if (first := next(_records(sheet), None))}
    if not headers:
        raise DropAutError(f"{path} is empty.")
    wanted = set(map(key_of, options.columns))
    titles = [title for title, cells in headers.items() if wanted and wanted <= set(map(key_of, cells))]
    titles = titles or [title for title, cells in headers.items() if any(is_name(cell, options) for cell in cells)]
    if options.sheet is not None:
        titles = [title for title in headers if title.casefold() == options.sheet.casefold()]
    elif len(headers) == 1:
        titles = list(headers)
    if len(titles) != 1:
        choices = first_few(list(map(repr, titles or headers)), 10)
        raise DropAutError(f"{path}: cannot tell which sheet with data is meant. Give --sheet one of {choices}.")
    return titles[0]


def _records(sheet: Any) -> Records:
    sheet.reset_dimensions()  # some programs state them wrongly
    rows = enumerate(sheet.iter_rows(min_row=1), 1)
    return ((number, cells) for number, row in rows if filled(cells := list(map(_shown, row))))


def _shown(cell: Any) -> str:
    """With the zeros that its format adds, as in 007 and 1.10."""
    if type(cell.value) is int and set(cell.number_format) == {"0"}:
        return str(cell.value).zfill(len(cell.number_format))
    if type(cell.value) in (int, float) and (decimals := _DECIMALS.fullmatch(cell.number_format)):
        padded = f"{cell.value:.{len(decimals[1])}f}"
        if float(padded) == cell.value:
            return padded
    return "" if cell.value is None else str(cell.value)
