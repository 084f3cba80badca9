"""Cells that hold more than a word: lists, which text files store in several ways, numbers, and images."""

import ast
import json
import math
import re
from decimal import Decimal
from functools import partial
from pathlib import Path
from typing import Any

from datasets import ClassLabel

from hf_dropaut.errors import DropAutError, brief

_DECIMAL_COMMA = re.compile(r"[-+]?\d+,(\d{1,2}|\d{4,})|[-+]?0,\d{3}")  # 1,234 could be either
# Thousands that cannot be read otherwise: with the other mark for decimals, with two groups, or with spaces.
_GROUPED = re.compile(r"(?![-+]?\d+[.,]\d+$)[-+]?\d{1,3}(?P<mark>[.,'\s])\d{3}((?P=mark)\d{3})*((?!(?P=mark))[.,]\d+)?")
_NUMPY_STRINGS = re.compile(r"""\[('[^']*'|"[^"]*")(\s+('[^']*'|"[^"]*"))+\]""")


def is_blank(value: Any) -> bool:
    return value in (None, "", []) or (isinstance(value, str) and value.isspace())


def as_text(value: Any) -> str | None:
    """Any other value as JSON. A number stays as it was typed, also in a list."""
    if isinstance(value, list) and all(isinstance(item, Decimal | int) for item in value):
        return f"[{', '.join(map(str, map(as_text, value)))}]"
    if isinstance(value, str | Decimal):
        return str(value)
    return None if value is None else json.dumps(value, ensure_ascii=False, default=_number_or_text)


def _number_or_text(value: Any) -> float | str:
    return float(value) if isinstance(value, Decimal) else str(value)


def as_list(value: Any, feature: Any = None) -> list[Any] | None:
    """The items of a list, also as JSON, Python or NumPy prints one, with class ids as their names. Or None."""
    if isinstance(value, str) and (text := value.strip()).startswith("[") and text.endswith("]"):
        if _NUMPY_STRINGS.fullmatch(text):  # Python would join these strings into one
            return [item[1:-1] for item in re.findall(r"""'[^']*'|"[^"]*\"""", text)]
        for parse in (
            partial(json.loads, parse_float=str),
            ast.literal_eval,
            lambda text: list(map(int, text[1:-1].split())),
        ):
            try:
                value = parse(text)
                break
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                continue
    if not isinstance(value, list):
        return None
    if isinstance(classes := getattr(feature, "feature", None), ClassLabel):
        return [classes.names[item] if item >= 0 else item for item in value]
    return value


def as_words(value: Any, feature: Any = None) -> list[str]:
    items = as_list(value, feature)
    return str(value or "").split() if items is None else list(map(str, items))


def as_number(value: Any) -> float:
    text = "" if value is None else str(value).strip()
    grouped = _GROUPED.fullmatch(text)
    digits = text.replace(grouped["mark"], "") if grouped else text.replace("_", " ")  # Python would read 1_000
    try:
        number = float(digits.replace(",", ".") if grouped or _DECIMAL_COMMA.fullmatch(text) else digits)
    except ValueError:
        number = math.nan
    if not abs(number) < 1e30:
        raise DropAutError(
            f"the target {brief(text, 40)!r} is not a plain number. Write it as in 1234.5, or delete the row. "
            "If the labels are classes, pass --task classification."
        )
    return number


def image_source(cell: Any, folder: Path) -> Path | bytes:
    """What a cell stands for: the bytes that it embeds, or a file that it names relative to `folder`."""
    cell = (cell["bytes"] or cell["path"]) if isinstance(cell, dict) else cell
    if not cell:
        raise DropAutError("the image is missing. Fill it in, or delete the row.")
    return cell if isinstance(cell, bytes) else path_in(folder, cell)


def path_in(folder: Path, cell: object) -> Path:
    return folder / str(cell).strip().replace("\\", "/")
