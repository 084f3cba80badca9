"""Writing the predictions for a whole file or folder, a batch at a time, so that memory does not grow with the rows."""

import csv
import itertools
import json
import re
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyarrow import parquet

from hf_dropaut.errors import DropAutError
from hf_dropaut.files import atomic_write

from .cells import as_text
from .formats import read_rows
from .records import ROW, FileOptions

PREDICTION = "prediction"
_FIGURE = re.compile(
    "score|probability_|predictive_entropy|mutual_information|standard_deviation|perplexity|words|entities"
    "|label_set|lower_bound|upper_bound"
)
_ENTITY = pa.struct(
    {
        **dict.fromkeys(("label", "text"), pa.string()),
        **dict.fromkeys(("start", "end", "first_word", "last_word"), pa.int64()),
        "score": pa.float64(),
    }
)
_ROWS_PER_GROUP = 1024
_CELLS_PER_GROUP = 2**22
_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_NUMBER = re.compile(r"[-+]?\d+([.,]\d+)?([eE][-+]?\d+)?")


def in_batches(rows: Iterable[dict[str, Any]], size: int) -> Iterator[list[dict[str, Any]]]:
    remaining = iter(rows)
    return iter(lambda: list(itertools.islice(remaining, size)), [])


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
        names = [name.rstrip("_") for name in next(read_rows(path, FileOptions(header=True)), {}) if name != ROW]
    except (DropAutError, OSError):
        return False
    return list(itertools.dropwhile(_FIGURE.match, reversed(names)))[:1] == [PREDICTION]


def write_rows(target: Path, rows: Iterator[dict[str, Any]], types: Mapping[str, Any]) -> None:
    """The file appears only when it is whole."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(target) as draft:
        _WRITERS[target.suffix.lower()](draft, rows, types)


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
    groups = _row_groups(rows, types)
    group = next(groups)
    schema = pa.schema(
        {name: types[name] or pa.string() if name in types else _type_of(name, cells) for name, cells in group.items()}
    )
    texts = [name for name in types if types[name] in (None, pa.string())]
    probabilities = {name for name, cells in group.items() if isinstance(cells, array)}
    others: Any = [name for name in group if name not in probabilities]
    with parquet.ParquetWriter(path, schema, use_dictionary=others, write_statistics=others) as writer:
        while group:
            group |= {name: list(map(as_text, group[name])) for name in texts}
            writer.write_table(pa.Table.from_pydict(group, schema))
            group.clear()
            group = next(groups, {})


def _row_groups(rows: Iterator[dict[str, Any]], types: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Some rows at a time, by column. Probabilities are packed, since a row may have thousands."""
    for first in rows:
        columns: dict[str, Any] = {
            name: array("d") if name.startswith("probability_") and name not in types else [] for name in first
        }
        size = min(_ROWS_PER_GROUP, max(1, _CELLS_PER_GROUP // len(first)))
        for row in itertools.chain([first], itertools.islice(rows, size - 1)):
            for name, cell in row.items():
                columns[name].append(cell)
        yield columns


def _type_of(name: str, cells: Sequence[Any]) -> Any:
    """The first rows may have no labels, or no figure."""
    if name.rstrip("_") == "entities":
        return pa.list_(_ENTITY)
    kind = pa.array(cells).type
    if kind == pa.list_(pa.null()):
        return pa.list_(pa.string() if name.rstrip("_") in (PREDICTION, "words") else pa.float64())
    return pa.float64() if kind == pa.null() else kind


_WRITERS: dict[str, Callable[..., None]] = {".csv": _write_csv, ".jsonl": _write_json, ".parquet": _write_parquet}
