"""Users' files as data sets whose rows remember where they came from."""

import glob
import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from datasets import Dataset, Features, Value, concatenate_datasets
from datasets.exceptions import DatasetGenerationError
from pyarrow import ArrowException

from hf_dropaut.errors import DropAutError, brief

from .formats import MAX_TEXT_CHARACTERS, ROW, TABLE_SUFFIXES, Rows, format_of, read_rows

__all__ = ["IMAGE_SUFFIXES", "MAX_TEXT_CHARACTERS", "ROW", "TABLE_SUFFIXES", "Table", "read_table", "visible"]

IMAGE_SUFFIXES = (".avif", ".bmp", ".gif", ".heic", ".jfif", ".jpeg", ".jpg", ".png", ".ppm", ".tif", ".tiff", ".webp")
_BATCH_BYTES = 2**21
_READERS = 2  # part of the cache key: raise it when a file would be read differently


@dataclass(frozen=True)
class Table:
    """Attributes:
    origin: The name to blame in errors.
    folder: What paths in its cells are relative to.
    split: Its name among the splits of a data set, if it is one.
    parts: If it joins several files, each one's first index and name.
    ignored: Files beside or inside it that were not read.
    """

    rows: Dataset
    origin: str
    folder: Path = Path()
    split: str | None = None
    parts: tuple[tuple[int, str], ...] = ()
    ignored: tuple[str, ...] = ()

    def where(self, index: int) -> str:
        """A row as its author sees it: in a spreadsheet, the header is row 1."""
        origin = next((name for start, name in reversed(self.parts) if start <= index), self.origin)
        return f"{origin}, row {self.rows[index][ROW] if ROW in self.rows.column_names else index + 1}"

    def values(self, column: str) -> Iterator[Any]:
        for batch in self.rows.select_columns([column]).iter(self.batch_size):
            yield from batch[column]

    @property
    def batch_size(self) -> int:
        """How many rows to hold in memory at once."""
        return rows_per_batch(self.rows.data.nbytes // max(1, self.rows.data.num_rows))


def rows_per_batch(row_bytes: int) -> int:
    return min(max(1, _BATCH_BYTES // max(1, row_bytes)), 1000)


def read_table(path: Path, encoding: str) -> Table:
    if not path.exists():
        raise DropAutError(f"{path} does not exist. Check the path.")
    if path.is_dir():
        others = (str(file) for file in files_in(path) if file.suffix.lower() not in IMAGE_SUFFIXES)
        return Table(_cached(_image_rows, ["image", "label"], _class_folders(path)), str(path), ignored=tuple(others))
    if format_of(path) != ".parquet":
        columns = list({key: None for row in read_rows(path, encoding) for key in row if key != ROW})
        return Table(_cached(_text_rows, columns, path, encoding, (_READERS, file_hash(path))), str(path), path.parent)
    try:
        return Table(Dataset.from_parquet(glob.escape(str(path))), str(path), path.parent)
    except (ArrowException, DatasetGenerationError) as error:
        raise DropAutError(f"{path} cannot be read ({brief(error.__cause__ or error)}). Export it again.") from None


def joined(tables: Sequence[Table]) -> Table:
    starts = [sum(len(table.rows) for table in tables[:index]) for index in range(len(tables))]
    for table in tables:
        if set(table.rows.column_names) != set(tables[0].rows.column_names):
            raise DropAutError(f"{table.origin} has other columns than {tables[0].origin}. Give both the same header.")
    parts = tuple(zip(starts, (table.origin for table in tables), strict=True))
    rows = concatenate_datasets([table.rows for table in tables])
    return replace(tables[0], rows=rows, origin=", ".join(name for _, name in parts), parts=parts)


def file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def as_text(value: Any) -> str | None:
    return value if isinstance(value, str | None) else json.dumps(value, ensure_ascii=False, default=str)


def _text_rows(path: Path, encoding: str, stamp: Any) -> Rows:
    """`stamp` is part of the cache key, so that an edited file is read again."""
    for row in read_rows(path, encoding):
        yield {key: value if key == ROW else as_text(value) for key, value in row.items()}


def _cached(reader: Callable[..., Rows], columns: list[str], *key: Any) -> Dataset:
    """Stream `reader(*key)` into the `datasets` cache, from where it is memory-mapped."""
    if not columns:
        raise DropAutError(f"{key[0]} has no data rows.")
    features = Features({**dict.fromkeys(columns, Value("string")), ROW: Value("int64")})
    try:
        return Dataset.from_generator(lambda: reader(*key), features=features)
    except DatasetGenerationError as error:
        raise DropAutError(f"{key[0]} cannot be read ({brief(error.__cause__ or error)}). Export it again.") from None


def files_in(folder: Path) -> Iterator[Path]:
    """At any depth, in order, without hidden ones."""
    for path in visible(folder):
        yield from files_in(path) if path.is_dir() else [path]


def visible(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not path.name.startswith((".", "__MACOSX")))


def _class_folders(root: Path) -> tuple[tuple[str, str, int], ...]:
    """Each image with its class and its modification time, which is part of the cache key."""
    images = []
    for folder in visible(root):
        if folder.suffix.lower() in IMAGE_SUFFIXES and folder.is_file():
            raise DropAutError(f"{folder} lies outside the class folders. Move it into the folder of its class.")
        for path in sorted(files_in(folder)) if folder.is_dir() else ():
            if path.suffix.lower() in IMAGE_SUFFIXES:
                images.append((str(path.absolute()), folder.name, path.stat().st_mtime_ns))
    if not images:
        raise DropAutError(f"{root} holds no images. Use one folder for each class, as in {root / 'cat' / '1.jpg'}.")
    return tuple(images)


def _image_rows(images: tuple[tuple[str, str, int], ...]) -> Rows:
    for number, (path, label, _) in enumerate(images, 1):
        yield {"image": path, "label": label, ROW: number}
