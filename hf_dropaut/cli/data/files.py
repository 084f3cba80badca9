"""Users' files as data sets whose rows remember where they came from."""

import glob
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from datasets import Dataset, Features, Value, concatenate_datasets
from datasets.exceptions import DatasetGenerationError
from pyarrow import ArrowException

from hf_dropaut.errors import DropAutError, brief
from hf_dropaut.progress import with_progress
from hf_dropaut.saved.checksum import file_hash

from .cells import as_text
from .formats import PARQUET, layout_of, read_rows
from .headers import are_numbered
from .image_folders import IMAGE_SUFFIXES, class_rows, files_in
from .records import ROW, FileOptions, Rows

_BATCH_BYTES = 2**21
_READERS = 4  # part of the cache key: raise it when a file would be read differently


@dataclass(frozen=True)
class Table:
    rows: Dataset
    origin: str  # the name to blame in errors
    folder: Path = Path()  # what paths in its cells are relative to
    split: str | None = None  # its name among the splits of a data set, if it is one
    parts: tuple[tuple[int, str], ...] = ()  # if it joins several files, each one's first index and name
    ignored: tuple[str, ...] = ()  # files beside or inside it that were not read
    layout: str | None = None  # what kind of file it was read from, if from one

    @property
    def names(self) -> list[str]:
        return [name for name in self.rows.column_names if name != ROW]

    @property
    def is_numbered(self) -> bool:
        """Whether its columns have numbers for names, as those of a file without a header do."""
        return are_numbered(self.names)

    def where(self, index: int) -> str:
        """A row as its author sees it: in a spreadsheet, the header is row 1."""
        origin = next((name for start, name in reversed(self.parts) if start <= index), self.origin)
        return f"{origin}, row {self.rows[index][ROW] if ROW in self.rows.column_names else index + 1}"

    @contextmanager
    def blaming(self, index: int) -> Iterator[None]:
        """Name this row in any error."""
        try:
            yield
        except DropAutError as error:
            raise DropAutError(f"{self.where(int(index))}: {error}") from None

    def values(self, column: str) -> Iterator[Any]:
        for batch in self.rows.select_columns([column]).iter(self.batch_size):
            yield from batch[column]

    @property
    def batch_size(self) -> int:
        """How many rows to hold in memory at once."""
        return rows_per_batch(self.rows.data.nbytes // max(1, self.rows.data.num_rows))


def rows_per_batch(row_bytes: int) -> int:
    return min(max(1, _BATCH_BYTES // max(1, row_bytes)), 1000)


def read_table(path: Path, options: FileOptions) -> Table:
    if not path.exists():
        raise DropAutError(f"{path} does not exist. Check the path.")
    if path.is_dir():
        images = list(class_rows(path))
        others = (str(file) for file in files_in(path) if file.suffix.lower() not in IMAGE_SUFFIXES)
        return Table(_cached(lambda: iter(images), ["image", "label"]), str(path), ignored=tuple(others))
    layout = layout_of(path, options)
    try:
        rows = Dataset.from_parquet(glob.escape(str(path))) if layout == PARQUET else _read_as_text(path, options)
    except (ArrowException, DatasetGenerationError) as error:
        raise DropAutError(f"{path} cannot be read ({brief(error.__cause__ or error)}). Export it again.") from None
    return Table(rows, str(path), path.parent, layout=layout)


def _read_as_text(path: Path, options: FileOptions) -> Dataset:
    columns: dict[str, None] = {}
    longest = 0
    for row in with_progress(read_rows(path, options), f"Reading {path.name}"):
        columns |= {name: None for name in row if name != ROW}
        longest = max(longest, sum(len(cell) for cell in row.values() if isinstance(cell, str | list)))
    if not columns:
        raise DropAutError(f"{path} has no data rows.")
    return _cached(partial(_text_rows, path, options, (_READERS, file_hash(path))), columns, longest)


def joined(tables: Sequence[Table]) -> Table:
    starts = [sum(len(table.rows) for table in tables[:index]) for index in range(len(tables))]
    for table in tables:
        if set(table.rows.column_names) != set(tables[0].rows.column_names):
            raise DropAutError(f"{table.origin} has other columns than {tables[0].origin}. Give both the same header.")
    parts = tuple(zip(starts, (table.origin for table in tables), strict=True))
    rows = concatenate_datasets([table.rows for table in tables])
    return replace(tables[0], rows=rows, origin=", ".join(name for _, name in parts), parts=parts)


def _text_rows(path: Path, options: FileOptions, stamp: Any) -> Rows:
    """`stamp` is part of the cache key, so that an edited file is read again."""
    for row in read_rows(path, options, as_typed=True):
        yield {key: value if key == ROW else as_text(value) for key, value in row.items()}


def _cached(read: Callable[[], Rows], columns: Iterable[str], row_bytes: int = 0) -> Dataset:
    """Stream the rows into the `datasets` cache, from where they are memory-mapped."""
    features = Features({**dict.fromkeys(columns, Value("string")), ROW: Value("int64")})
    return Dataset.from_generator(read, features=features, writer_batch_size=rows_per_batch(row_bytes))
