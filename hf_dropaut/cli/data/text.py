"""Tokenizers, and texts as dynamically padded batches."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from datasets.fingerprint import Hasher
from tokenizers import Regex, Tokenizer, normalizers
from transformers import PreTrainedTokenizerFast

from hf_dropaut.batches import IGNORED_LABEL

from .batching import Batch, batch_labels
from .records import check_length
from .splits import Split

_SPARE_TOKENS = 128  # past the limit, so that a word or a tag that is cut in two cannot change the tokens before it
_CHARACTERS_PER_TOKEN = 8  # more than most texts have
_TEXTS_PER_BATCH = 64
_CHAT_MARKING = 2  # part of the cache key: raise it when other tokens of a chat would be learned


def clean_up() -> list[normalizers.Normalizer]:
    """The paper's preparation of IMDb: no HTML tags, no repeated spaces, lower case."""
    tags, spaces = Regex(r"</?[a-zA-Z][^<>]*>"), Regex(r"\s+")
    return [normalizers.Replace(tags, " "), normalizers.Replace(spaces, " "), normalizers.Lowercase()]


def with_clean_up(tokenizer: Any) -> PreTrainedTokenizerFast:
    """The tokenizer with the clean-up inside it, so that whoever loads it sees the tokens that training saw.

    It becomes the generic class, because BertTokenizer and its like rebuild their normaliser when they load.
    """
    backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
    backend.normalizer = normalizers.Sequence([*clean_up(), *filter(None, [backend.normalizer])])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        model_input_names=tokenizer.model_input_names,
        padding_side=tokenizer.padding_side,
        chat_template=tokenizer.chat_template,
        **tokenizer.special_tokens_map,
    )


def shortened(tokenizer: Any, text: str) -> str:
    """A start of the text that fills the tokenizer's limit. Tokenizers work on all of a text before they cut it."""
    check_length(text)
    wanted = tokenizer.model_max_length + _SPARE_TOKENS
    size = _CHARACTERS_PER_TOKEN * wanted
    while 2 * size < len(text) and tokenizer.truncation_side == "right":
        if len(tokenizer(text[:size], add_special_tokens=False, verbose=False)["input_ids"]) >= wanted:
            return text[:size]
        size *= 2
    return text


def sizes_of(encoded: Any) -> dict[str, list[Any]]:
    """The columns by which `TextExamples` groups its rows and counts those that were cut."""
    return {"length": list(map(len, encoded["input_ids"])), "cut": [bool(row.overflowing) for row in encoded.encodings]}


class TextExamples:
    """The split's rows, tokenised once into the `datasets` cache and cut to the tokenizer's `model_max_length`."""

    def __init__(self, split: Split, tokenizer: Any) -> None:
        rows = split.inputs()
        tokenizer.backend_tokenizer.no_truncation()  # left on by any earlier call, and it would change the cache key
        recipe = (
            rows._fingerprint,
            tokenizer.backend_tokenizer.to_str(),
            tokenizer.model_max_length,
            tokenizer.model_input_names,
            type(self).__name__,
            split.columns.is_chat and (tokenizer.chat_template, _CHAT_MARKING),
            split.columns.are_words and split.labels.tolist(),
        )
        encoded = rows.map(
            partial(self._encode, split, tokenizer),
            batched=True,
            batch_size=min(_TEXTS_PER_BATCH, split.table.batch_size),
            with_indices=True,
            remove_columns=rows.column_names,
            new_fingerprint=Hasher.hash(recipe),
            desc="Tokenising",
        )
        self.labels = split.labels
        self.class_count = split.class_count
        self.lengths: np.ndarray | None = encoded.data["length"].to_numpy()
        self.rows = encoded.remove_columns(["length", "cut"]).with_format("arrow")
        self.tokenizer, self.cut = tokenizer, int(encoded.data["cut"].to_numpy().sum())

    def batch(self, indices: Sequence[int], augmentation_seed: int | None = None) -> Batch:
        rows = self.rows[indices].to_pydict()
        by_token = rows.pop("labels", None)
        width = max(2, *map(len, rows["input_ids"]))
        padded = self.tokenizer.pad(rows, padding="max_length", max_length=width, return_attention_mask=True)
        batch = {name: torch.from_numpy(np.array(values, dtype=np.int64)) for name, values in padded.items()}
        if by_token is None:
            return batch | {"labels": batch_labels(self.labels[indices], self.class_count)}
        labels = torch.full_like(batch["input_ids"], IGNORED_LABEL)
        unpadded = [label for row in by_token for label in row]
        labels[batch["attention_mask"].bool()] = torch.tensor(unpadded, dtype=torch.int64)
        return batch | {"labels": labels}

    @classmethod
    def _encode(cls, split: Split, tokenizer: Any, rows: dict[str, list[Any]], positions: list[int]) -> dict[str, Any]:
        texts = []
        for row, position in enumerate(positions):
            with split.blaming(position):
                cells = (rows[name][row] for name in split.columns.inputs)
                texts.append([shortened(tokenizer, split.columns.text_of(cell)) for cell in cells])
        encoded = tokenizer(*map(list, zip(*texts, strict=True)), truncation=True, return_attention_mask=False)
        labels = cls._token_labels(encoded, rows[split.columns.inputs[0]], split.labels[positions])
        return {**encoded, **sizes_of(encoded), **labels}

    @staticmethod
    def _token_labels(encoded: Any, cells: list[Any], labels: np.ndarray) -> dict[str, Any]:
        """For a task with a label for each token."""
        return {}
