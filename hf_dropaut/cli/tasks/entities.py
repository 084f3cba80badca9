"""A plain text's words, and the entities that a sentence's tags stand for."""

import itertools
import re
from collections.abc import Collection, Sequence
from statistics import fmean
from typing import Any

from ..data.conll import ENTITY_TAG

OUTSIDE = "O"
UNNAMED_KIND = "ENTITY"  # of the tags B and I
_IDEOGRAPHS = "\u3040-\u30ff\u3400-\u9fff"
_PUNCTUATION = r""".,;:!?()\[\]{}"'\u2018-\u201f\u00ab\u00bb\u00a1\u00bf\u2014\u2026"""
_PUNCTUATION += "\u3001-\u3002\u3008-\u3011\uff01-\uff0c\uff1a\uff1b\uff1f"  # of Chinese and Japanese


def _word_pattern(alone: str) -> re.Pattern[str]:
    """The characters in `alone` are words of their own, but for those inside a number, a name or an address."""
    letter = rf"[^\s{alone}]"
    inner_sign = r"\.|(?<=\d)[,:](?=\d)|:(?=//)|['\u2019](?!s\b)"
    abbreviation = r"(?:[A-Za-z]\.){2,}|[A-Z][a-z]?\.(?=\s)"
    return re.compile(rf"{abbreviation}|['\u2019]s\b|{letter}+(?:(?:{inner_sign}){letter}+)*|\.+|\S")


_WORD = _word_pattern(_PUNCTUATION)
_WORD_OR_IDEOGRAPH = _word_pattern(_PUNCTUATION + _IDEOGRAPHS)


def words_in(text: str) -> list[str]:
    """As tagged corpora divide a text: punctuation stands alone, and so do ideographs that no spaces group."""
    if re.search(r"\s[,.](\s|$)", text):  # it is divided already
        return text.split()
    is_spaced = re.search(rf"[{_IDEOGRAPHS}] [{_IDEOGRAPHS}]", text)
    return (_WORD if is_spaced else _WORD_OR_IDEOGRAPH).findall(text)


def read_tags(names: Collection[str], outside: str = OUTSIDE) -> dict[str, tuple[str, str]]:
    """Each tag's mark and kind of entity. Any tag but `outside` that has no mark is an entity of one word.

    A bare letter is a mark only if all the tags have one, since some parts of speech are named so too.
    """
    matches = {name: ENTITY_TAG.fullmatch(name) for name in names if name != outside}
    return {
        name: (match["mark"], match["kind"] or UNNAMED_KIND)
        if match and match["mark"] and (match["kind"] or all(matches.values()))
        else ("S", name)
        for name, match in matches.items()
    }


def spans(tags: Sequence[str | None], meanings: dict[str, tuple[str, str]]) -> set[tuple[int, int, str]]:
    """The entities in BIO, BIOES, BILOU or BMES tags, as CoNLL's script reads them. `meanings` is from `read_tags`."""
    found: list[tuple[int, int, str]] = []
    is_open = False
    for position, tag in enumerate(tags):
        mark, kind = meanings.get(tag or "", (OUTSIDE, ""))
        if is_open and mark in "IMEL" and found[-1][2] == kind:
            found[-1] = (found[-1][0], position, kind)
        elif mark != OUTSIDE:
            found.append((position, position, kind))
        is_open = mark in "BIM"
    return set(found)


def entities(
    text: str, words: Sequence[str], found: Collection[tuple[int, int, str]], scores: Sequence[float | None]
) -> list[dict[str, Any]]:
    """Each of the spans that were `found` as `text[start:end]`, with the mean score of its words."""
    ends = list(itertools.accumulate(words, lambda end, word: text.index(word, end) + len(word), initial=0))[1:]
    described = []
    for first, last, label in sorted(found):
        start = ends[first] - len(words[first])
        described.append(
            {
                "label": label,
                "text": text[start : ends[last]],
                "start": start,
                "end": ends[last],
                "first_word": first,
                "last_word": last,
                "score": fmean(score or 0.0 for score in scores[first : last + 1]),
            }
        )
    return described
