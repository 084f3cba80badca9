"""Rows that are copies of each other, which must not be both trained on and scored."""

import hashlib
import unicodedata
from collections.abc import Sequence

import numpy as np


def mark_of(contents: Sequence[str | bytes]) -> int:
    """A 64-bit hash of a row's inputs. Texts that differ only in case or spacing are copies to most tokenizers."""
    digest = hashlib.blake2b(digest_size=8)
    for content in contents:
        if isinstance(content, str):
            content = " ".join(unicodedata.normalize("NFC", content).casefold().split()).encode(errors="replace")
        digest.update(len(content).to_bytes(8) + content)
    return int.from_bytes(digest.digest())


class Copies:
    """A table's rows in groups of copies, from which whole groups are set aside."""

    def __init__(self, marks: np.ndarray) -> None:
        _, self._first_row, self._group, self._size = np.unique(
            marks, return_index=True, return_inverse=True, return_counts=True
        )
        self._is_taken = np.zeros(len(self._size), bool)

    def left(self) -> np.ndarray:
        """Whether each row is still there."""
        return ~self._is_taken[self._group]

    def take(self, order: np.ndarray, size: int, *, keep: np.ndarray) -> np.ndarray:
        """Set aside up to `size` rows from the start of `order`, each with its copies, and none of `keep`.

        A group stands where its first row does, so that large ones are no likelier to be drawn. If none fits, the
        smallest is taken.
        """
        groups = self._group[order]
        is_free = ~self._is_taken[groups] & ~np.isin(groups, self._group[keep])
        groups = groups[is_free & (self._first_row[groups] == order)]
        chosen = []
        for group in groups:
            if self._size[group] <= size:
                chosen.append(group)
                size -= self._size[group]
            if not size:
                break
        if len(groups) and not chosen:
            chosen.append(groups[self._size[groups].argmin()])
        self._is_taken[chosen] = True
        return np.flatnonzero(np.isin(self._group, chosen))
