"""Predicting for a whole file or folder, a batch at a time, so that memory does not grow with the rows."""

import csv
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
from datasets import Dataset
from pyarrow import parquet

from hf_dropaut.errors import DropAutError

from .cells import image_source
from .columns import infer_columns
from .files import IMAGE_SUFFIXES, Table, as_text, files_in
from .formats import ROW, Rows, format_of, read_rows
from .settings import DataSettings

PREDICTION = "prediction"
_SCALARS = {str: pa.string(), int: pa.int64(), float: pa.float64(), bool: pa.bool_()}
_FIGURE = re.compile("score|probability_|predictive_entropy|mutual_information|standard_deviation|perplexity|words")
_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_NUMBER = re.compile(r"[-+]?\d+([.,]\d+)?([eE][-+]?\d+)?")


@dataclass(frozen=True)
class Source:
    """A file or a folder of images, after one pass that checked it and found its size and its columns' types."""

    path: Path
    encoding: str
    count: int
    types: Mapping[str, Any]

    @classmethod
    def of(cls, path: Path, encoding: str) -> "Source":
        if not path.exists():
            raise DropAutError(f"{path} does not exist. Check the path.")
        count, seen = 0, dict[str, set[type]]()
        for row in _rows(path, encoding):
            count += 1
            for name, value in row.items():
                seen.setdefault(name, set()).add(str if type(value) is int and abs(value) >= 2**63 else type(value))
        if not count:
            raise DropAutError(f"{path} has no {'images' if path.is_dir() else 'data rows'}.")
        if path.is_file() and format_of(path) == ".parquet":
            return cls(path, encoding, count, {field.name: field.type for field in parquet.read_schema(path)})
        kinds = {name: found - {type(None)} for name, found in seen.items() if name != ROW}
        kinds = {name: {float} if found == {int, float} else found for name, found in kinds.items()}
        return cls(
            path,
            encoding,
            count,
            {name: _SCALARS.get(*found) if len(found) == 1 else None for name, found in kinds.items()},
        )

    def rows(self) -> Rows:
        return _rows(self.path, self.encoding)

    def input_columns(self, settings: DataSettings, trained_on: Sequence[str], *, is_image: bool) -> Sequence[str]:
        """Those that are named, or else those that the model was trained on, or else the only plausible ones."""
        by_key = {name.casefold(): name for name in self.types}
        is_named = settings.text_column or settings.image_column
        if len(self.types) == 1 and len(trained_on) < 2 and not is_named:
            return list(self.types)
        if trained_on and not is_named and all(name.casefold() in by_key for name in trained_on):
            return [by_key[name.casefold()] for name in trained_on]
        sample = list(itertools.islice(self.rows(), 200))
        cells = {name: [_as_cell(row.get(name)) for row in sample] for name in self.types}
        columns = infer_columns(Table(Dataset.from_dict(cells), str(self.path)), settings, labelled=False)
        if columns.is_image != is_image:
            wanted = "image" if is_image else "text"
            raise DropAutError(
                f"The model needs {wanted}s, which {self.path} does not seem to hold. "
                f"Name their column with --{wanted}_column."
            )
        return columns.inputs

    def image(self, row: Mapping[str, Any], column: str) -> Path | bytes:
        try:
            return image_source(row.get(column), self.path if self.path.is_dir() else self.path.parent)
        except DropAutError as error:
            raise DropAutError(f"{self.path}, row {row[ROW]}: {error}") from None


def _rows(path: Path, encoding: str) -> Rows:
    if not path.is_dir():
        return read_rows(path, encoding)
    images = (file for file in files_in(path) if file.suffix.lower() in IMAGE_SUFFIXES)
    return ({"image": file.relative_to(path).as_posix(), ROW: number} for number, file in enumerate(images, 1))


def in_batches(rows: Iterable[dict[str, Any]], size: int) -> Iterator[list[dict[str, Any]]]:
    remaining = iter(rows)
    return iter(lambda: list(itertools.islice(remaining, size)), [])


def _as_cell(value: Any) -> str | None:
    return (
        "embedded.png" if isinstance(value, bytes) or (isinstance(value, dict) and "bytes" in value) else as_text(value)
    )


def beside(row: Mapping[str, Any], prediction: Mapping[str, Any], columns: Sequence[str]) -> dict[str, Any]:
    """The input's columns, then the answer, then its figures. A name that the input has gets an underscore."""
    (_, answer), *figures = prediction.items()
    added = {PREDICTION: answer} | {name: value for name, value in figures if name != "probabilities"}
    added |= {f"probability_{name}": value for name, value in prediction.get("probabilities", {}).items()}
    result = {name: row.get(name) for name in columns}
    for name, value in added.items():
        while name in result:
            name += "_"
        result[name] = value
    return result


def check_target(target: Path, source: Path, *, overwrite: bool) -> None:
    if target.suffix.lower() not in _WRITERS:
        raise DropAutError(f"{target}: predictions are written as {', '.join(_WRITERS)}. Use one of these suffixes.")
    if not target.exists():
        return
    if target.samefile(source):
        raise DropAutError(f"{target} is the input. Choose another --output_file.")
    if not _holds_predictions(target):
        raise DropAutError(
            f"{target} was not written by hf-dropaut, which would replace it. Choose another --output_file."
        )
    if not overwrite:
        raise DropAutError(f"{target} already holds predictions. Choose another file, or pass --overwrite_output_file.")


def _holds_predictions(path: Path) -> bool:
    """Ours end with the answer, followed by nothing but its figures."""
    try:
        names = [name.rstrip("_") for name in next(read_rows(path, "utf-8-sig"), {}) if name != ROW]
    except (DropAutError, OSError):
        return False
    return list(itertools.dropwhile(_FIGURE.match, reversed(names)))[:1] == [PREDICTION]


def write_rows(target: Path, rows: Iterator[dict[str, Any]], types: Mapping[str, Any]) -> None:
    """The file appears only when it is whole."""
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{target.name}.partial")
    try:
        _WRITERS[target.suffix.lower()](draft, rows, types)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def as_json(row: Mapping[str, Any]) -> str:
    return json.dumps(row, default=_printable)


def _printable(value: Any) -> str | None:
    return None if isinstance(value, bytes) else str(value)  # an embedded image stays only in Parquet


def _write_json(path: Path, rows: Iterable[dict[str, Any]], types: Mapping[str, Any]) -> None:
    with path.open("w", encoding="utf-8") as file:
        file.writelines(as_json(row) + "\n" for row in rows)


def _write_csv(path: Path, rows: Iterator[dict[str, Any]], types: Mapping[str, Any]) -> None:
    def inert(value: Any) -> Any:
        """A spreadsheet would run text that starts like a formula, unless an apostrophe comes first."""
        if isinstance(value, list | dict):
            return json.dumps(value, ensure_ascii=False, default=_printable)
        is_formula = isinstance(value, str) and _FORMULA.match(value) and not _NUMBER.fullmatch(value)
        return f"'{value}" if is_formula else None if isinstance(value, bytes) else value

    with path.open("w", encoding="utf-8-sig", newline="") as file:  # Excel needs the mark to read UTF-8
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)  # or a semicolon in a text could start a cell
        for number, row in enumerate(rows):
            writer.writerows([map(inert, cells) for cells in [row.keys()] * (number == 0) + [row.values()]])  # type: ignore[operator]


def _write_parquet(path: Path, rows: Iterator[dict[str, Any]], types: Mapping[str, Any]) -> None:
    batches = in_batches(rows, 1024)
    first = next(batches)
    schema = pa.schema(
        {name: types[name] or pa.string() if name in types else _type_of(name, first) for name in first[0]}
    )
    with parquet.ParquetWriter(path, schema) as writer:
        for batch in itertools.chain([first], batches):
            texts = [name for name in types if types[name] in (None, pa.string())]
            writer.write_table(
                pa.Table.from_pylist([row | {name: as_text(row[name]) for name in texts} for row in batch], schema)
            )


def _type_of(name: str, rows: list[dict[str, Any]]) -> Any:
    """The first rows may have no labels, or no figure."""
    kind = pa.array([row[name] for row in rows]).type
    if kind == pa.list_(pa.null()):
        return pa.list_(pa.string() if name.rstrip("_") in (PREDICTION, "words") else pa.float64())
    return pa.float64() if kind == pa.null() else kind


_WRITERS: dict[str, Callable[..., None]] = {".csv": _write_csv, ".jsonl": _write_json, ".parquet": _write_parquet}
