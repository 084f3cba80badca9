"""The rows of a file, one at a time, each with the number that its author sees.

Every cell of a text file is read as text, so that a review which reads "NA" stays a review.
"""

import gzip
import itertools
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from decimal import Decimal
from functools import partial
from pathlib import Path
from zipfile import BadZipFile

from pyarrow import ArrowException, parquet

from hf_dropaut.errors import DropAutError, brief

from .conll import is_conll, read_conll
from .delimited import read_delimited
from .headers import is_name
from .json_rows import read_json
from .records import ROW, FileOptions, Rows, first_lines, format_of, open_lines
from .sheets import read_sheet

LINES = "lines"
TABLE = "table"
CONLL = "conll"
JSON = "json"
SHEET = "sheet"
PARQUET = "parquet"
_LAYOUTS = {
    **dict.fromkeys((".csv", ".tsv"), TABLE),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), JSON),
    **dict.fromkeys((".conll", ".conllu", ".iob", ".iob2", ".bio"), CONLL),
    ".xlsx": SHEET,
    ".parquet": PARQUET,
}
TABLE_SUFFIXES = (*_LAYOUTS, ".txt")
TEXT_SUFFIXES = tuple(suffix for suffix in TABLE_SUFFIXES if suffix not in (".xlsx", ".parquet"))  # may be gzipped


def read_rows(path: Path, options: FileOptions, *, as_typed: bool = False) -> Rows:
    """With `as_typed`, JSON's 1.10 is a `Decimal`, which keeps its zero."""
    readers: dict[str, Callable[[Path, FileOptions], Rows]] = {
        LINES: _read_lines,
        TABLE: read_delimited,
        CONLL: read_conll,
        JSON: partial(read_json, parse_float=Decimal if as_typed else float),
        SHEET: read_sheet,
        PARQUET: _read_parquet,
    }
    with reading(path, options):
        yield from readers[layout_of(path, options)](path, options)


@contextmanager
def reading(path: Path, options: FileOptions) -> Iterator[None]:
    """Turn the errors of a file that cannot be read into one line."""
    try:
        yield
    except UnicodeError as error:
        raise DropAutError(
            f"{path} is not in the encoding {options.encoding.removesuffix('-sig')} ({brief(error)}). Save it as "
            "UTF-8, or name its encoding, as in --file_encoding cp1252, or utf-16 for Excel's Unicode Text."
        ) from None
    except (ArrowException, BadZipFile, EOFError, KeyError, gzip.BadGzipFile) as error:
        raise DropAutError(f"{path} cannot be read ({brief(error)}). Export it again.") from None


def layout_of(path: Path, options: FileOptions) -> str:
    """The suffix tells the family of formats. Within that of plain text, the flag or else the content decides."""
    promised = _LAYOUTS.get(format_of(path))
    if promised not in (None, TABLE) or (promised and options.txt_format == LINES):
        return promised
    if options.txt_format:
        return options.txt_format
    if not promised and format_of(path) != ".txt":
        raise DropAutError(
            f"{path}: cannot read {path.suffix or 'such'} files. Save it as CSV, TSV, XLSX, JSON, CoNLL, text or "
            "Parquet. If it is text, say which kind with --txt_format."
        )
    with reading(path, options):
        if is_conll(path, options):
            return CONLL
        lines = list(filter(None, map(str.strip, first_lines(path, options.encoding)))) or [""]
    names = sum(is_name(cell.strip('" '), options) for cell in re.split("[\t,;]", lines[0]))
    has_header = names > 1 or (names and "\t" in lines[0])
    return TABLE if promised or has_header or sum("\t" in line for line in lines) > len(lines) / 2 else LINES


def _read_parquet(path: Path, options: FileOptions) -> Rows:
    batches = parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False).iter_batches(256)
    for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
        yield row | {ROW: number}


def _read_lines(path: Path, options: FileOptions) -> Rows:
    with open_lines(path, options.encoding) as lines:
        rows = ({"text": line.strip(), ROW: number} for number, line in enumerate(lines, 1) if line.strip())
        yield from itertools.islice(rows, int(bool(options.header)), None)
