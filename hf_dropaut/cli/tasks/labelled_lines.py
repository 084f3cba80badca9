"""Lines of text that carry labels, which a language model would learn as words."""

import re
import warnings
from collections.abc import Sequence

from hf_dropaut.errors import DropAutError

from ..data.columns import repeats, sample_of
from ..data.files import Table

_LABEL = r"(?P<label>[\w.+-]+(?: [\w-]+)?)"
_SET_APART = (rf'"?{_LABEL}"?\s*[,;|:@].+', rf'.+[,;|@]\s*"?{_LABEL}"?(?<!\.)', r"(?P<label>[-+]?\d+) .+")
_FIRST_OR_LAST_WORD = (r"(?P<label>\w+) .+", r".+ (?P<label>\w+)")
_LABEL_CHARACTERS = 30
_ROWS_PER_CLASS = 4


def refuse_labelled_lines(table: Table) -> None:
    """Refuse labels that are set apart from their texts, and warn of words that may be labels."""
    for start, origin in table.parts if len(table.parts) > 1 else ():
        lines = table.rows[start : start + _LABEL_CHARACTERS]["text"]
        if repeats(lines) and max(map(len, lines)) < _LABEL_CHARACTERS:
            raise DropAutError(
                f"{origin} seems to hold labels, which would be trained on as texts. Put the texts and their "
                "labels in two columns of one file, as `paste texts.txt labels.txt` does, and give it to --train_file."
            )
    lines = sample_of(table)["text"]
    remedy = "To learn them, put a tab, a comma or a semicolon between label and text, and pass --txt_format table."
    if any("__label__" in line for line in lines) or any(_labels(lines, pattern) for pattern in _SET_APART):
        raise DropAutError(
            f"{table.origin}: its lines seem to hold labels. {remedy} To learn all as text, pass --task causal-lm."
        )
    inner_words = {word for line in lines for word in line.split()[1:-1]}
    for labels in (_labels(lines, pattern) for pattern in _FIRST_OR_LAST_WORD):
        if labels and len(labels & inner_words) < len(labels) / 2:
            warnings.warn(f"{table.origin}: words such as {min(labels)!r} may be labels. {remedy}", stacklevel=2)


def _labels(lines: Sequence[str], pattern: str) -> set[str]:
    """What the pattern finds in nearly every line, if that takes a few values, as classes do."""
    found = [match["label"] for line in lines if (match := re.fullmatch(pattern, line))]
    are_classes = len(found) > 0.9 * len(lines) and 1 < len(set(found)) <= len(found) / _ROWS_PER_CLASS
    return set(found) if are_classes else set()
