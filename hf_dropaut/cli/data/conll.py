"""CoNLL files: a word and its tags on each line, and a blank line after each sentence."""

import csv
import itertools
import re
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from hf_dropaut.errors import DropAutError

from .names import USUAL_NAMES, key_of
from .records import ROW, FileOptions, Rows, first_lines, format_of, open_lines

ENTITY_TAG = re.compile(r"O|(?P<mark>[BIMELSUW])([-_](?P<kind>\S+))?")
_WORD = re.compile(r"(?!.*\w\.[a-z]{3,4}$)\S{1,30}")  # and no file name
_CONLL_U = ("id", "tokens", "lemmas", "tags", "xpos", "feats", "head", "deprel", "deps", "misc")
_COMMENT = re.compile(r"# \S+( \S+)? = ")
_NO_WORD = re.compile(r"\d+[-.]\d+")  # in CoNLL-U, the ids of contractions and of elided words
_QUOTED = re.compile(r'(^|\t)"(""|[^"\t]*[,;][^"\t]*)"(\t|$)|\t"[^"\t]+"$')  # by a spreadsheet: a sign, or every field
_LONG_SENTENCE = 100

Sentence = list[tuple[int, list[str]]]  # each line's number and fields


def are_entity_tags(cells: Sequence[str]) -> bool:
    """Bare letters count only beside O, since B and M, or S, M and L, also name classes."""
    tags = list(filter(ENTITY_TAG.fullmatch, cells))
    return len(tags) > 0.7 * len(cells) and any(tag == "O" or len(tag) > 1 for tag in tags)


def is_conll(path: Path, options: FileOptions) -> bool:
    """Whether its first lines form sentences of single words, each with a tag."""
    _, sentences, columns = _start_of(path, options)
    if len(columns) < 2 or len(columns[0]) < 0.9 * sum(map(len, sentences)):
        return False
    place, tags = _words_and_tags(columns)
    if not tags:
        return False
    words, last, is_table = columns[place], columns[tags[-1]], format_of(path) != ".txt"
    if are_entity_tags(last):
        return len(sentences) > 1 or not is_table
    are_words = sum(map(bool, map(_WORD.fullmatch, words))) > 0.9 * len(words)
    has_sentences = len(sentences) > 2 and 1.5 <= len(words) / len(sentences) <= _LONG_SENTENCE
    is_tagged = are_words and has_sentences and len(set(last)) <= len(words) / 2
    if is_tagged and is_table and len(set(words)) == len(words):
        raise DropAutError(f"{path} may hold sentences or a list of words. Say which with --txt_format conll or table.")
    return is_tagged


def read_conll(path: Path, options: FileOptions) -> Rows:
    separator, _, columns = _start_of(path, options)
    names, has_header = _names(path, columns, options)
    with open_lines(path, options.encoding) as lines:
        for index, sentence in enumerate(_sentences(lines, separator, len(names))):
            words = []
            for number, fields in sentence[int(has_header and index == 0) :]:
                if len(fields) != len(names):
                    raise DropAutError(
                        f"{path}, line {number}: it has {len(fields)} fields, and the other lines of this CoNLL file "
                        f"have {len(names)}. Give each word its tags. If it is plain text, pass --txt_format lines."
                    )
                if all(fields) and not (names == _CONLL_U and _NO_WORD.fullmatch(fields[0])):
                    words.append(fields)
            if words:
                yield dict(zip(names, map(list, zip(*words, strict=True)), strict=True)) | {ROW: sentence[0][0]}


def _start_of(path: Path, options: FileOptions) -> tuple[str, list[Sentence], list[tuple[str, ...]]]:
    """The separator, the first sentences, and the columns of their lines that have the usual number of fields."""
    lines = first_lines(path, options.encoding)
    marks = (mark for mark in "\t;," if sum(mark in line and " " not in line for line in lines) > len(lines) / 2)
    separator = next(marks, "," if format_of(path) == ".csv" else "\t")
    widths = Counter(len(_fields(line, separator, 0)) for line in lines if not line.startswith("#"))
    width = max(filter(None, widths), key=widths.__getitem__, default=0)
    sentences = list(_sentences(lines, separator, width))
    rows = [fields for sentence in sentences for _, fields in sentence if len(fields) == width]
    return separator, sentences, list(zip(*rows, strict=True))


def _words_and_tags(columns: Sequence[Sequence[str]]) -> tuple[int, list[int]]:
    """The place of the words, which vary most, and those of the columns that may be their tags, with the best last."""
    variety = [len({cell for cell in column if not cell.isdigit()}) for column in columns]
    entities = [place for place, column in enumerate(columns) if are_entity_tags(column)]
    words = max(range(len(columns)), key=lambda place: (place not in entities, variety[place]))
    if entities:  # the chunks of a parse have the same form
        entities = [place for place in entities if "B-NP" not in columns[place]] or entities
        return words, sorted(entities, key=lambda place: -columns[place].count("O"))
    tags = [place for place, column in enumerate(columns) if place != words and len(set(column)) > 1]
    return words, sorted(tags, key=lambda place: 0 < variety[place] < variety[words] / 2)


def _names(path: Path, columns: Sequence[Sequence[str]], options: FileOptions) -> tuple[tuple[str, ...], bool]:
    """The columns' names, and whether a header comes first. One that a flag asks for has the name that it gives."""
    if len(columns) < 2:
        return ("tokens",), False
    if len(columns) == len(_CONLL_U) and all(cell[:1].isdigit() for cell in columns[0]):
        return _CONLL_U, False
    wanted = set(map(key_of, options.columns))
    words, tags = _words_and_tags(columns)
    first, *others = columns[tags[-1] if tags else -1]
    is_odd = key_of(first) in USUAL_NAMES or (are_entity_tags(others) and not ENTITY_TAG.fullmatch(first))
    has_header = is_odd and first not in others if options.header is None else options.header
    if len(tags) > 1 and not options.columns:
        warnings.warn(f"{path}: of the columns {tags}, the last is read as the tags. See --label_column.", stacklevel=2)
    tags = [place for place in tags if str(place) not in wanted] or [len(columns) - 1]
    roles = {tags[-1]: "tags", words: "tokens"}
    names = []
    for place, column in enumerate(columns):
        asked = [name for name in (str(place), *column[:has_header]) if key_of(name) in wanted]
        names.append(asked[0] if asked else roles.get(place, str(place)))
    return tuple(names), has_header


def _fields(line: str, separator: str, width: int) -> list[str]:
    """Spare separators are dropped, but for those around an empty word."""
    if separator != "\t" or _QUOTED.search(line):
        cells = next(csv.reader([line], delimiter=separator), [])
    else:
        cells = line.split("\t") if "\t" in line.rstrip() else re.split("[ \t]", line)
    cells = [cell.strip(" \n") for cell in cells]
    fields = list(filter(None, cells))
    if not fields or len(fields) != width - 1 or len(cells) < width:
        return fields
    lacks_word = not cells[0] or any(are_entity_tags([cell]) for cell in (cells[0], cells[-1]))
    return ["", *fields] if lacks_word else fields


def _sentences(lines: Iterable[str], separator: str, width: int) -> Iterator[Sentence]:
    sentence: Sentence = []
    for number, line in enumerate(itertools.chain(lines, [""]), 1):
        fields = _fields(line, separator, width)
        is_comment = not sentence and line.startswith("#") and (len(fields) != width or _COMMENT.match(line))
        if fields and "-DOCSTART-" not in fields and not is_comment:
            sentence.append((number, fields))
        elif sentence:
            yield sentence
            sentence = []
