"""The file or folder that `predict` reads, and which of its columns the model gets."""

import copy
import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
from datasets import Dataset
from pyarrow import parquet
from torch.utils.data import DataLoader

from hf_dropaut.errors import DropAutError
from hf_dropaut.heads.sample import spread
from hf_dropaut.progress import with_progress
from hf_dropaut.skipping.answers import LIST_LENGTH
from hf_dropaut.skipping.trial import MOST_SEARCHED_ROWS

from .cells import as_text, image_source
from .columns import are_texts, find_column, header_advice, infer_columns, listed, named, repeats
from .files import Table
from .formats import CONLL, LINES, PARQUET, SHEET, TABLE, layout_of, read_rows
from .image_folders import images_in
from .names import key_of
from .processors import encode, takes_images
from .records import ROW, Rows
from .settings import DataSettings

_SCALARS = {str: pa.string(), int: pa.int64(), float: pa.float64(), bool: pa.bool_()}
_TYPES = {frozenset([kind]): arrow for kind, arrow in _SCALARS.items()} | {frozenset([int, float]): pa.float64()}
_SAMPLE_ROWS = 200
_SAMPLE_CHARACTERS = 1000


class Source:
    """A file or a folder of images. A first pass checks it, and finds its size and its columns' types."""

    def __init__(self, path: Path, settings: DataSettings, trained_on: Sequence[str]) -> None:
        options = settings.file_options()
        self.path = path
        self.folder = path if path.is_dir() else path.parent  # that the paths of images are relative to
        self.options = replace(options, columns=options.columns or tuple(trained_on))
        self.layout = None if path.is_dir() else layout_of(path, self.options)
        self.count = 0
        seen: dict[str, set[type]] = {}
        for row in with_progress(self.rows(), f"Reading {path.name}"):
            self.count += 1
            for name, value in row.items():
                seen.setdefault(name, set()).add(str if type(value) is int and abs(value) >= 2**63 else type(value))
        if not self.count:
            advice = " If its only row is not a header, pass --header no." if self.layout in (TABLE, SHEET) else ""
            raise DropAutError(f"{path} has no {'images' if path.is_dir() else 'data rows'}.{advice}")
        self.types = {name: _TYPES.get(frozenset(kinds - {type(None)})) for name, kinds in seen.items() if name != ROW}
        if self.layout == PARQUET:
            self.types = {field.name: field.type for field in parquet.read_schema(path)}

    def rows(self) -> Rows:
        if not self.path.is_dir():
            return read_rows(self.path, self.options)
        names = (file.relative_to(self.path).as_posix() for file in images_in(self.path))
        return ({"image": name, ROW: number} for number, name in enumerate(names, 1))

    def images(self, rows: Sequence[dict[str, Any]], name: str) -> list[list[Any]]:
        return [[image_source(row.get(name), self.folder) for row in rows]]

    def naming_bad_row(self, read: Callable[[Any], Any], rows: Sequence[dict[str, Any]]) -> Any:
        """`read(rows)`. If that fails, they are read one by one, so that the error can name the row."""
        try:
            return read(rows)
        except DropAutError as error:
            if len(rows) == 1:
                raise DropAutError(f"{self.path}, row {rows[0][ROW]}: {error}") from None
            for row in rows:
                self.naming_bad_row(read, [row])
            raise

    def sample_batches(self, names: Sequence[str], config: Any, processor: Any) -> DataLoader[Any]:
        """Batches from all over the source. Each has consecutive rows, by whose order a reranker is judged."""
        kept = set(spread(-(-self.count // LIST_LENGTH), MOST_SEARCHED_ROWS // LIST_LENGTH).tolist())
        sample: Any = [
            {name: row.get(name) for name in (*names, ROW)}
            for index, row in enumerate(self.rows())
            if index // LIST_LENGTH in kept
        ]
        processor = copy.deepcopy(processor)  # encoding may give it a length limit, which must not be saved

        def batch_of(rows: Sequence[dict[str, Any]]) -> dict[str, Any]:
            columns = self.images(rows, names[0]) if takes_images(config) else [[row[n] for row in rows] for n in names]
            return dict(encode(config, processor, columns))

        return DataLoader(sample, LIST_LENGTH, collate_fn=partial(self.naming_bad_row, batch_of))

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
        found = named(sample.names, [[key_of(name)]])
        cells = list(sample.values(found[0])) if found and sample.is_numbered else []
        if not found:
            problem = f"and {self.path} has only {listed(sample.names)}"
        elif cells and (repeats(cells) or not are_texts(cells)):  # a number does not say what its column holds
            problem = f"which in {self.path} seems to hold labels or numbers"
        else:
            return find_column(sample, name)
        raise DropAutError(
            f"The model was trained on the column {name!r}, {problem}. "
            f"Name the column to use with {flag}.{header_advice(sample)}"
        )

    def _inferred(self, sample: Table, settings: DataSettings, *, is_image: bool) -> list[str]:
        wanted = "image" if is_image else "text"
        columns = infer_columns(sample, settings, labelled=False)
        if columns.is_image != is_image:
            raise DropAutError(
                f"The model needs {wanted}s, which {self.path} does not seem to hold. "
                f"Name their column with --{wanted}_column."
            )
        return list(columns.inputs)

    def _sample(self) -> Table:
        start = itertools.islice(self.rows(), _SAMPLE_ROWS)
        rows = [{name: _as_cell(row.get(name)) for name in self.types} for row in start]
        return Table(Dataset.from_list(rows), str(self.path), layout=self.layout)


def _as_cell(value: Any) -> str | None:
    if isinstance(value, bytes) or (isinstance(value, dict) and "bytes" in value):
        return "embedded.png"
    text = as_text(value)
    return text and text[:_SAMPLE_CHARACTERS]
