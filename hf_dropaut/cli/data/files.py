"""Users' files as data sets whose rows remember where they came from."""

import glob
import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from pathlib import Path
from typing import Any

from datasets import Dataset, Features, Value, concatenate_datasets
from datasets.exceptions import DatasetGenerationError
from pyarrow import ArrowException

from hf_dropaut.errors import DropAutError, brief

from .formats import LINES, PARQUET, layout_of, read_rows
from .headers import are_numbered
from .progress import with_progress
from .records import ROW, FileOptions, Rows

IMAGE_SUFFIXES = (".avif", ".bmp", ".gif", ".heic", ".jfif", ".jpeg", ".jpg", ".png", ".ppm", ".tif", ".tiff", ".webp")
_BATCH_BYTES = 2**21
_LABEL_CHARACTERS = 30
_READERS = 3  # part of the cache key: raise it when a file would be read differently


@dataclass(frozen=True)
class Table:
    """Attributes:
    origin: The name to blame in errors.
    folder: What paths in its cells are relative to.
    split: Its name among the splits of a data set, if it is one.
    parts: If it joins several files, each one's first index and name.
    ignored: Files beside or inside it that were not read.
    layout: What kind of file it was read from, if from one.
    """

    rows: Dataset
    origin: str
    folder: Path = Path()
    split: str | None = None
    parts: tuple[tuple[int, str], ...] = ()
    ignored: tuple[str, ...] = ()
    layout: str | None = None

    @property
    def is_numbered(self) -> bool:
        """Whether its columns have numbers for names, as those of a file without a header do."""
        return are_numbered(name for name in self.rows.column_names if name != ROW)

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


def read_table(path: Path, options: FileOptions) -> Table:
    if not path.exists():
        raise DropAutError(f"{path} does not exist. Check the path.")
    if path.is_dir():
        others = (str(file) for file in files_in(path) if file.suffix.lower() not in IMAGE_SUFFIXES)
        return Table(_cached(_image_rows, ["image", "label"], _class_folders(path)), str(path), ignored=tuple(others))
    layout = layout_of(path, options)
    if layout != PARQUET:
        columns: dict[str, None] = {}
        longest = 0
        for row in with_progress(read_rows(path, options), f"Reading {path.name}"):
            columns |= {name: None for name in row if name != ROW}
            longest = max(longest, sum(len(cell) for cell in row.values() if isinstance(cell, str | list)))
        rows = _cached(_text_rows, list(columns), path, options, (_READERS, file_hash(path)), row_bytes=longest)
        return Table(rows, str(path), path.parent, layout=layout)
    try:
        return Table(Dataset.from_parquet(glob.escape(str(path))), str(path), path.parent, layout=layout)
    except (ArrowException, DatasetGenerationError) as error:
        raise DropAutError(f"{path} cannot be read ({brief(error.__cause__ or error)}). Export it again.") from None


def joined(tables: Sequence[Table]) -> Table:
    starts = [sum(len(table.rows) for table in tables[:index]) for index in range(len(tables))]
    for table in tables:
        if set(table.rows.column_names) != set(tables[0].rows.column_names):
            raise DropAutError(f"{table.origin} has other columns than {tables[0].origin}. Give both the same header.")
        if table.layout == LINES and len(tables) > 1 and _holds_labels(table):
            raise DropAutError(
                f"{table.origin} seems to hold labels, which would be trained on as texts. Put the texts and their "
                "labels in two columns of one file, as `paste texts.txt labels.txt` does, and give it to --train_file."
            )
    parts = tuple(zip(starts, (table.origin for table in tables), strict=True))
    rows = concatenate_datasets([table.rows for table in tables])
    return replace(tables[0], rows=rows, origin=", ".join(name for _, name in parts), parts=parts)


def _holds_labels(lines: Table) -> bool:
    start = lines.rows[: lines.batch_size]["text"]
    are_short = max(map(len, start)) < _LABEL_CHARACTERS
    return "label" in Path(lines.origin).name.lower() or (are_short and len(set(start)) <= len(start) / 10)


def file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def as_text(value: Any) -> str | None:
    if isinstance(value, Decimal):
        return str(value)
    return value if isinstance(value, str | None) else json.dumps(value, ensure_ascii=False, default=str)


def _text_rows(path: Path, options: FileOptions, stamp: Any) -> Rows:
    """`stamp` is part of the cache key, so that an edited file is read again."""
    for row in read_rows(path, options, as_typed=True):
        yield {key: value if key == ROW else as_text(value) for key, value in row.items()}


def _cached(reader: Callable[..., Rows], columns: list[str], *key: Any, row_bytes: int = 0) -> Dataset:
    """Stream `reader(*key)` into the `datasets` cache, from where it is memory-mapped."""
    if not columns:
        raise DropAutError(f"{key[0]} has no data rows.")
    features = Features({**dict.fromkeys(columns, Value("string")), ROW: Value("int64")})
    try:
        return Dataset.from_generator(
            lambda: reader(*key), features=features, writer_batch_size=rows_per_batch(row_bytes)
        )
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
