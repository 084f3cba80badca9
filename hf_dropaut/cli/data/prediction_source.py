"""The file or folder that `predict` reads, and which of its columns the model gets."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pyarrow as pa
from datasets import Dataset
from pyarrow import parquet

from hf_dropaut.errors import DropAutError

from .cells import image_source
from .columns import are_texts, find_column, header_advice, infer_columns, listed, repeats
from .files import IMAGE_SUFFIXES, Table, as_text, files_in
from .formats import CONLL, LINES, PARQUET, SHEET, TABLE, layout_of, read_rows, reading
from .headers import is_name
from .progress import with_progress
from .records import ROW, FileOptions, Rows
from .settings import DataSettings
from .sheets import possible_sheets

_SCALARS = {str: pa.string(), int: pa.int64(), float: pa.float64(), bool: pa.bool_()}
_SAMPLE_ROWS = 200
_SAMPLE_CHARACTERS = 1000


@dataclass(frozen=True)
class Source:
    """A file or a folder of images, after one pass that checked it and found its size and its columns' types."""

    path: Path
    options: FileOptions
    layout: str | None  # None for a folder
    count: int
    types: Mapping[str, Any]

    @classmethod
    def of(cls, path: Path, settings: DataSettings, trained_on: Sequence[str]) -> "Source":
        options = settings.file_options()
        options = replace(options, columns=options.columns or tuple(trained_on))
        layout = None if path.is_dir() else layout_of(path, options)
        with reading(path, options):
            if layout == SHEET and len(sheets := possible_sheets(path, options)) > 1:
                raise DropAutError(f"{path}: cannot tell which of {listed(sheets)} to predict for. Name the --sheet.")
        count = 0
        seen: dict[str, set[type]] = {}
        for row in with_progress(_rows(path, options), f"Reading {path.name}"):
            count += 1
            for name, value in row.items():
                seen.setdefault(name, set()).add(str if type(value) is int and abs(value) >= 2**63 else type(value))
        if not count:
            advice = " If its only row is not a header, pass --header no." * (layout in (TABLE, SHEET))
            raise DropAutError(f"{path} has no {'images' if path.is_dir() else 'data rows'}.{advice}")
        if layout == PARQUET:
            return cls(path, options, layout, count, {field.name: field.type for field in parquet.read_schema(path)})
        kinds = {name: found - {type(None)} for name, found in seen.items() if name != ROW}
        kinds = {name: {float} if found == {int, float} else found for name, found in kinds.items()}
        types = {name: _SCALARS.get(*found) if len(found) == 1 else None for name, found in kinds.items()}
        return cls(path, options, layout, count, types)

    def rows(self) -> Rows:
        return _rows(self.path, self.options)

    def input_columns(self, settings: DataSettings, trained_on: Sequence[str], *, is_image: bool) -> list[str]:
        """Those that the flags name, or else the model's own. Only a model that names none gets inferred ones."""
        sample = self._sample()
        first = settings.text_column or settings.image_column
        flags = ["--image_column"] if is_image else ["--text_column", "--text_pair_column"]
        if not first and not settings.text_pair_column:
            has_no_names = self.layout in (None, LINES) or sample.is_numbered
            if has_no_names and len(self.types) == max(1, len(trained_on)):
                return list(self.types)
            if self.layout == CONLL and "tokens" in self.types and len(trained_on) < 2:
                return ["tokens"]
        if not first and not trained_on:
            return self._inferred(sample, settings, is_image=is_image)
        names = []
        for flag, given, own in itertools.zip_longest(flags, (first, settings.text_pair_column), trained_on):
            if given or own:
                names.append(find_column(sample, given) if given else self._own_column(sample, own, flag))
        return names

    def _own_column(self, sample: Table, name: str, flag: str) -> str:
        try:
            found = find_column(sample, name)
        except DropAutError:
            found = None
        # A number does not say what its column holds, and this file's may be in another order.
        if found and sample.is_numbered and (repeats(cells := list(sample.values(found))) or not are_texts(cells)):
            raise DropAutError(
                f"The model was trained on the column {name!r}, which in {self.path} seems to hold labels or numbers. "
                f"Name the column to use with {flag}.{header_advice(sample)}"
            )
        if found is None:
            raise DropAutError(
                f"The model was trained on the column {name!r}, and {self.path} has only {listed(list(self.types))}. "
                f"Name the column to use with {flag}.{header_advice(sample)}"
            )
        return found

    def _inferred(self, sample: Table, settings: DataSettings, *, is_image: bool) -> list[str]:
        wanted = "image" if is_image else "text"
        is_sure = self.layout not in (TABLE, SHEET) or self.options.header is not None or sample.is_numbered
        if not (is_sure or any(is_name(name, self.options) for name in self.types)):
            raise DropAutError(
                f"{self.path}: cannot tell whether the first row, {listed(list(self.types))}, is a header. "
                f"Pass --header yes or --header no, or name the --{wanted}_column."
            )
        columns = infer_columns(sample, settings, labelled=False)
        if columns.is_image != is_image:
            raise DropAutError(
                f"The model needs {wanted}s, which {self.path} does not seem to hold. "
                f"Name their column with --{wanted}_column."
            )
        return list(columns.inputs)

    def _sample(self) -> Table:
        cells: dict[str, list[str | None]] = {name: [] for name in self.types}
        for row in itertools.islice(self.rows(), _SAMPLE_ROWS):
            for name, column in cells.items():
                column.append(_as_cell(row.get(name)))
        return Table(Dataset.from_dict(cells), str(self.path), layout=self.layout)

    def image(self, row: Mapping[str, Any], column: str) -> Path | bytes:
        try:
            return image_source(row.get(column), self.path if self.path.is_dir() else self.path.parent)
        except DropAutError as error:
            raise DropAutError(f"{self.path}, row {row[ROW]}: {error}") from None


def _rows(path: Path, options: FileOptions) -> Rows:
    if not path.is_dir():
        return read_rows(path, options)
    images = (file for file in files_in(path) if file.suffix.lower() in IMAGE_SUFFIXES)
    return ({"image": file.relative_to(path).as_posix(), ROW: number} for number, file in enumerate(images, 1))


def _as_cell(value: Any) -> str | None:
    if isinstance(value, bytes) or (isinstance(value, dict) and "bytes" in value):
        return "embedded.png"
    text = as_text(value)
    return text and text[:_SAMPLE_CHARACTERS]
