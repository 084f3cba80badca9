"""JSON: an object on each line, an array of objects, or one object as pandas writes a table."""

import itertools
import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from hf_dropaut.errors import DropAutError, brief

from .records import MAX_LINE_CHARACTERS, ROW, FileOptions, Rows, format_of, open_lines, open_text

_LISTS_IN_A_ROW = {"tokens", "words", "messages", "conversations"}


def read_json(path: Path, options: FileOptions, parse_float: Callable[[str], Any] = float) -> Rows:
    decode = json.JSONDecoder(parse_float=parse_float).decode
    read = _values_by_line if _is_lines(path, options.encoding) else _values_in_document
    for number, row in read(path, options.encoding, decode):
        if not isinstance(row, dict):
            raise DropAutError(
                f"{path}, row {number}: this is not a JSON object. Write one object per line, or an array of them."
            )
        yield row | {ROW: number}


def _values_by_line(path: Path, encoding: str, decode: Callable[[str], Any]) -> Iterator[tuple[int, Any]]:
    with open_lines(path, encoding) as lines:
        yield from ((number, _or_none(decode, line)) for number, line in enumerate(lines, 1) if not line.isspace())


def _values_in_document(path: Path, encoding: str, decode: Callable[[str], Any]) -> Iterator[tuple[int, Any]]:
    with open_text(path, encoding) as file:
        text = file.read()
    try:
        return enumerate(_rows_in(decode(text)), 1)
    except (ValueError, RecursionError) as error:
        raise DropAutError(f"{path} is not valid JSON ({brief(error)}). Export it again.") from None


def _or_none(decode: Callable[[str], Any], line: str) -> Any:
    with suppress(ValueError, RecursionError):
        return decode(line)
    return None


def _is_lines(path: Path, encoding: str) -> bool:
    with open_text(path, encoding) as file:
        starts = iter(lambda: file.readline(MAX_LINE_CHARACTERS), "")  # a whole document may be one line
        lines = list(itertools.islice(filter(None, map(str.strip, starts)), 2))
    if lines and lines[0].startswith("["):
        return False
    return format_of(path) != ".json" or not lines or (len(lines) > 1 and _or_none(json.loads, lines[0]) is not None)


def _rows_in(document: Any) -> list[Any]:
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]
    data = document.get("data")
    if isinstance(data, list) and all(isinstance(row, dict) for row in data):
        return data
    if isinstance(data, list) and isinstance(names := document.get("columns"), list):
        return [dict(zip(map(str, names), row, strict=True)) if isinstance(row, list) else row for row in data]
    values = list(document.values())
    if all(isinstance(value, dict) for value in values):
        if all(map(str.isdigit, document)) and not any(key.isdigit() for value in values for key in value):
            return values  # by index
        index = dict.fromkeys(key for column in values for key in column)
        return [{name: column.get(key) for name, column in document.items()} for key in index]
    if all(isinstance(value, list) for value in values) and not _LISTS_IN_A_ROW & document.keys():
        return [dict(zip(document, row, strict=True)) for row in zip(*values, strict=True)]
    return [document]
