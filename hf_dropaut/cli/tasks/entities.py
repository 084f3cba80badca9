"""The entities that a sentence's tags stand for."""

import itertools
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from ..data.conll import ENTITY_TAG

OUTSIDE = "O"


def spans(tags: Sequence[str], outside: str = OUTSIDE) -> set[tuple[int, int, str]]:
    """The entities in BIO or BIOES tags, as CoNLL's script reads them. Any other tag is an entity of one word."""
    found: list[tuple[int, int, str]] = []
    is_open = False
    for position, tag in enumerate(tags):
        mark, kind = (tag[0], tag[2:]) if ENTITY_TAG.match(tag) else ("S", tag)
        if is_open and mark in "IEL" and found[-1][2] == kind:
            found[-1] = (found[-1][0], position, kind)
        elif tag != outside:
            found.append((position, position, kind))
        is_open = mark in "BI"
    return set(found)


def entities(
    text: str, words: Sequence[str], tags: Sequence[str | None], scores: Sequence[float | None], outside: str
) -> list[dict[str, Any]]:
    """Each is `text[start:end]`, with the mean score of its words. A word without a tag is in none."""
    ends = list(itertools.accumulate(words, lambda end, word: text.index(word, end) + len(word), initial=0))[1:]
    found = []
    for first, last, label in sorted(spans([tag or outside for tag in tags], outside)):
        start = ends[first] - len(words[first])
        found.append(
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
    return found
