"""CoNLL files: a word and its tags on each line, and a blank line after each sentence."""

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from hf_dropaut.errors import DropAutError

from .records import ROW, FileOptions, Rows, open_text

CONLL_SUFFIXES = (".conll", ".conllu", ".iob", ".iob2", ".bio")
ENTITY_TAG = re.compile(r"[BIESLU]-")
_CONLL_U = ("id", "tokens", "lemmas", "tags", "xpos", "feats", "head", "deprel", "deps", "misc")
_COMMENT = re.compile(r"# \S+( \S+)? = ")
_NO_WORD = re.compile(r"\d+[-.]\d+")  # in CoNLL-U, the ids of contractions and of elided words
_SAMPLE_LINES = 2000
_LONG_SENTENCE = 100

Sentence = list[tuple[int, list[str]]]  # each line's number and fields


def is_conll(lines: list[str]) -> bool:
    """Whether these first lines have equally many fields, and end in entity tags or form sentences with few tags."""
    width = _usual_width(lines)
    sentences = list(_sentences(lines, width))
    rows = [fields for sentence in sentences for _, fields in sentence]
    tags = [fields[-1] for fields in rows if len(fields) == width]
    if width < 2 or not tags or len(tags) < 0.9 * len(rows):
        return False
    if all(tag == "O" or ENTITY_TAG.match(tag) for tag in tags) and "O" in tags:
        return True
    are_words = sum(" " in fields[0] for fields in rows) < 0.1 * len(rows)
    has_sentences = len(sentences) > 2 and 1.5 <= len(rows) / len(sentences) <= _LONG_SENTENCE
    return are_words and has_sentences and len(set(tags)) <= len(tags) / 2


def read_conll(path: Path, options: FileOptions) -> Rows:
    with open_text(path, options.encoding) as file:
        start = list(itertools.islice(file, _SAMPLE_LINES))
        width = _usual_width(start)
        names = _names(list(_sentences(start, width)), width)
        for sentence in _sentences(itertools.chain(start, file), width):
            for number, fields in sentence:
                if len(fields) != width:
                    raise DropAutError(
                        f"{path}, line {number}: it has {len(fields)} fields, and the other lines of this CoNLL file "
                        f"have {width}. Give each word its tags. If it is plain text, pass --txt_format lines."
                    )
            words = [fields for _, fields in sentence if names != _CONLL_U or not _NO_WORD.fullmatch(fields[0])]
            yield {name: [fields[i] for fields in words] for i, name in enumerate(names)} | {ROW: sentence[0][0]}


def _names(sentences: list[Sentence], width: int) -> tuple[str, ...]:
    """The word comes first and the tag last. Where the lines start with a count, only CoNLL-U says which is which."""
    numbers = tuple(map(str, range(width)))
    if width > 2 and all(sentence[0][1][0][0].isdigit() for sentence in sentences):
        return _CONLL_U if width == len(_CONLL_U) else numbers
    return ("tokens", *numbers[1:-1], "tags")[:width]


def _fields(line: str) -> list[str]:
    """Only plain spaces separate, since a word may hold or be another kind."""
    line = line.strip(" \t\n")
    return [field.strip(" ") for field in line.split("\t" if "\t" in line else " ") if field.strip(" ")]


def _usual_width(lines: list[str]) -> int:
    widths = Counter(len(_fields(line)) for line in lines if line.strip() and not line.startswith("#"))
    return max(widths, key=widths.__getitem__, default=0)


def _sentences(lines: Iterable[str], width: int) -> Iterator[Sentence]:
    sentence: Sentence = []
    for number, line in enumerate(itertools.chain(lines, [""]), 1):
        fields = _fields(line)
        is_comment = not sentence and line.startswith("#") and (len(fields) != width or _COMMENT.match(line))
        if fields and fields[0] != "-DOCSTART-" and not is_comment:
            sentence.append((number, fields))
        elif sentence:
            yield sentence
            sentence = []
