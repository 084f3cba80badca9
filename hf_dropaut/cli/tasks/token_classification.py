"""One tag for each word, as in named-entity recognition. A word's first token stands for it."""

import itertools
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
import transformers as tf
from datasets import ClassLabel
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from hf_dropaut.batches import IGNORED_LABEL
from hf_dropaut.errors import DropAutError, brief

from ..data.batching import Batch, Examples, load_batches
from ..data.cells import as_list, as_words
from ..data.columns import Columns, find_column, header_advice, listed, sample_of
from ..data.conll import are_entity_tags
from ..data.files import Table
from ..data.labels import check_several, number_in, unknown_label
from ..data.processors import encode
from ..data.settings import DataSettings
from ..data.splits import Reader, Split, Splits
from ..data.text import TextExamples
from .base import Head, Inputs, Metric, Predictions, Task, logits_for, quoted, uncertainties
from .entities import OUTSIDE, entities, read_tags, spans, words_in

_WORDS, _TAGS = ("tokens", "words", "text", "sentence"), ("ner_tags", "labels", "label", "tags")
_SAMPLE_CHARACTERS = 5000


class _Tags(Reader):
    """Two columns, each of lists or of items with spaces between them."""

    def columns(self, table: Table, settings: DataSettings) -> Columns:
        by_key = {name.casefold(): name for name in table.names}
        words = settings.text_column or next((by_key[key] for key in _WORDS if key in by_key), None)
        others = [name for name in by_key.values() if name.casefold().endswith("tags")]
        only_other = others[0] if len(others) == 1 else None
        tags = settings.label_column or next((by_key[key] for key in _TAGS if key in by_key), only_other)
        if not (words and tags):
            raise DropAutError(
                f"{table.origin}: cannot tell the words and the tags among {listed(table.names)}. "
                f"Name them with --text_column and --label_column.{header_advice(table)}"
            )
        names = tuple(" ".join(settings.tag_names or ()).replace(",", " ").split())
        if len(set(names)) < len(names):
            raise DropAutError("--tag_names has a name twice. Give each tag its own.")
        inputs = (find_column(table, words),)
        if are_entity_tags(_some_words(table, inputs[0])):
            raise DropAutError(f"{table.origin}: column {words!r} holds tags. Name the words with --text_column.")
        return Columns(find_column(table, tags), inputs, are_words=True, tag_names=names)

    def classes(self, table: Table, columns: Columns) -> list[str]:
        if columns.tag_names:
            return list(columns.tag_names)
        feature = table.rows.features[columns.label]
        if isinstance(named := getattr(feature, "feature", None), ClassLabel):
            return list(named.names)
        names = {tag for value in table.values(columns.label) for tag in as_words(value)}
        check_several(names, table, columns.label)
        for name in sorted(names) if are_entity_tags([name.upper() for name in names]) else ():
            if others := [other for other in names - {name} if other.upper() == name.upper()]:
                raise DropAutError(f"{table.origin}: the tags {name!r} and {others[0]!r} differ only in case. Use one.")
        return sorted(names, key=lambda name: (name != OUTSIDE, number_in(name), name[2:], name))

    def labels(self, table: Table, columns: Columns, classes: list[str]) -> np.ndarray:
        ids, feature = {name: index for index, name in enumerate(classes)}, table.rows.features[columns.label]
        ids = {str(number): number for number in range(len(columns.tag_names))} | ids
        labels = np.empty(len(table.rows), object)
        pairs = zip(table.values(columns.inputs[0]), table.values(columns.label), strict=True)
        for row, (text, value) in enumerate(pairs):
            count, tags = len(as_words(text)), as_words(value, feature)
            if count != len(tags):
                raise DropAutError(
                    f"{table.where(row)}: it has {count} words and {len(tags)} tags. Give each word one."
                )
            for tag in set(tags) - ids.keys():
                if columns.tag_names:
                    raise DropAutError(f"{table.where(row)}: the tag {brief(tag, 40)!r} is not among --tag_names.")
                raise unknown_label(tag, table.where(row))
            labels[row] = np.array([ids[tag] for tag in tags], np.int32)
        return labels


def _some_words(table: Table, column: str) -> list[str]:
    """Words from all over the column. Only the start of a long text is split."""
    cells = sample_of(table)[column]
    starts = (str(cell or "")[:_SAMPLE_CHARACTERS] if as_list(cell) is None else cell for cell in cells)
    return [word for start in starts for word in as_words(start)]


def _first_tokens(encoding: Any, words: Sequence[str]) -> list[int | None]:
    """For the words joined by spaces. None for a word that has no token, as past the length limit."""
    starts = itertools.accumulate((len(word) + 1 for word in words), initial=0)
    end = max((stop for _, stop in encoding.offsets), default=0)
    tokens = (
        (encoding.char_to_token(position) for position in range(start, min(start + len(word), end)))
        for start, word in zip(starts, words, strict=False)
    )
    return [next((token for token in found if token is not None), None) for found in tokens]


class _Sentences(TextExamples):
    """A word's tag is the label of its first token. A word past the length limit has none, and is not read."""

    def __init__(self, split: Split, tokenizer: Any) -> None:
        super().__init__(split, tokenizer)
        self.read_words = self.rows.select_columns("read_words")
        self.rows = self.rows.remove_columns("read_words")

    @staticmethod
    def _token_labels(encoded: Any, cells: list[Any], labels: np.ndarray) -> dict[str, Any]:
        rows = []
        read_words = []
        for encoding, cell, tags in zip(encoded.encodings, cells, labels, strict=True):
            tokens = _first_tokens(encoding, as_words(cell))
            word_at = {token: word for word, token in enumerate(tokens) if token is not None}
            places = range(len(encoding.ids))
            rows.append([int(tags[word_at[token]]) if token in word_at else IGNORED_LABEL for token in places])
            read_words.append(np.array(list(word_at.values()), np.int64))
        return {"labels": rows, "read_words": read_words}


class TokenClassification(Task):
    name, noun, verb, reader = "token-classification", "token classifier", "tag", _Tags()
    class_suffixes = ("ForTokenClassification",)
    takes_pairs = False
    heads = {
        "texts": Head(
            tf.AutoModelForTokenClassification,
            tf.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING,
            name,
            "google-bert/bert-base-cased",
        )
    }
    metrics = {
        "f1": Metric("Entity F1", higher_is_better=True),
        "precision": Metric("Precision", higher_is_better=True),
        "recall": Metric("Recall", higher_is_better=True),
        "word_accuracy": Metric("Word accuracy", ".2%", higher_is_better=True),
        "log_loss": Metric("Log-loss"),
    }

    def suits(self, table: Table, settings: DataSettings) -> bool:
        columns, sample = self.reader.columns(table, settings), sample_of(table)
        return all(as_list(cell) is not None for name in (columns.label, *columns.inputs) for cell in sample[name])

    def configure(self, config: Any, splits: Splits) -> None:
        super().configure(config, splits)
        vars(config).pop("outside_tag", None)
        vars(config).pop("words_keep_punctuation", None)
        if _keeps_punctuation(splits.train):
            config.words_keep_punctuation = True
        if all(name.removeprefix("-").isdecimal() for name in splits.classes):
            counts = np.bincount(np.concatenate(list(splits.train.labels)), minlength=1)
            config.outside_tag = splits.classes[counts.argmax()]
            warnings.warn(
                f"The tags are numbers, so entities are scored word by word, and the most common tag, "
                f"{config.outside_tag}, is taken for no entity. Name them in order, as in --tag_names O B-PER I-PER.",
                stacklevel=2,
            )

    def examples(self, split: Split, processor: Any, augmentation: Sequence[str]) -> Examples:
        return _Sentences(split, processor)

    def target_of(self, batch: Batch, classes: Sequence[str], processor: Any) -> str:
        is_tagged = batch["labels"][0] != IGNORED_LABEL
        tokens = [processor.decode(token).strip() for token in batch["input_ids"][0, is_tagged, None]]
        tags = [classes[label] for label in batch["labels"][0, is_tagged]]
        return quoted(" ".join(map("{}/{}".format, tokens, tags)))

    def loss(self, model: nn.Module, batch: Batch, smoothing: float) -> Tensor:
        scores = logits_for(model, batch)
        labels = batch["labels"].to(scores.device).flatten()
        total = cross_entropy(scores.flatten(0, 1), labels, reduction="sum", label_smoothing=smoothing)
        return total / (labels != IGNORED_LABEL).sum().clamp_min(1)

    def measure(
        self, model: Any, batch: Batch, samples: int, sentences: Sequence[tuple[np.ndarray, list[int]]] = ()
    ) -> Tensor:
        """`sentences` has the tags of all of each row's words, and the places of those that the batch holds.

        The others get no tag, as in `predict`, so they count as wrong and their entities as missed.
        """
        names, meanings = model.config.id2label, _meanings(model.config)
        rows = []
        for row, (scores, labels) in enumerate(zip(logits_for(model, batch).cpu(), batch["labels"], strict=True)):
            is_tagged = labels != IGNORED_LABEL
            scores, labels = scores[is_tagged], labels[is_tagged]
            tags, read = sentences[row] if sentences else (labels.numpy(), list(range(len(labels))))
            predicted = np.full(len(tags), IGNORED_LABEL)
            predicted[read] = scores.argmax(-1).numpy()
            found, true = (spans(list(map(names.get, ids.tolist())), meanings) for ids in (predicted, tags))
            loss = float(cross_entropy(scores, labels, reduction="sum"))
            correct = int((predicted == tags).sum())
            rows.append([loss, len(read), correct, len(tags), len(found & true), len(found), len(true)])
        return torch.tensor(rows, dtype=torch.float64)

    def measurements(
        self, model: nn.Module, examples: Any, batches: Sequence[np.ndarray], samples: int = 0, workers: int = 0
    ) -> Iterator[Tensor]:
        for indices, batch in zip(batches, load_batches(examples, batches, workers=workers), strict=True):
            read = examples.read_words[indices]["read_words"].to_pylist()
            yield self.measure(model, batch, samples, list(zip(examples.labels[indices], read, strict=True)))

    def summarise(self, rows: np.ndarray) -> dict[str, float]:
        loss, read, correct, words, matched, found, true = rows.sum(0).tolist()
        return {
            "f1": 2 * matched / max(found + true, 1),
            "precision": matched / max(found, 1),
            "recall": matched / max(true, 1),
            "word_accuracy": correct / max(words, 1),
            "log_loss": loss / max(read, 1),
        }

    def predict(self, model: Any, processor: Any, inputs: Inputs, samples: int | None, mean: str) -> Predictions:
        texts = [_words_of(cell, model.config) for cell in inputs[0]]
        batch = encode(model.config, processor, [list(map(" ".join, texts))])
        best = logits_for(model, batch).softmax(-1).max(-1)
        figures = {"scores": best.values} | uncertainties(model, batch, samples, mean)
        for row, (cell, words) in enumerate(zip(inputs[0], texts, strict=True)):
            by_token = {"tags": [model.config.id2label[index] for index in best.indices[row].tolist()]}
            by_token |= {name: values[row].tolist() for name, values in figures.items()}
            tokens = _first_tokens(batch.encodings[row], words)
            by_word = {name: [None if t is None else values[t] for t in tokens] for name, values in by_token.items()}
            text = str(cell or "") if as_list(cell) is None else " ".join(words)
            found = entities(text, words, spans(by_word["tags"], _meanings(model.config)), by_word["scores"])
            yield by_word | {"words": words, "entities": found}

    def usage(self, is_image: bool, pairs: bool, config: Any = None) -> str:
        return '"The text to tag."'


def _keeps_punctuation(split: Split) -> bool:
    """Whether commas and full stops mostly hang on their words, as where a text was cut at its spaces."""
    words = _some_words(split.table, split.columns.inputs[0])
    alone = sum(word in (",", ".") for word in words)
    return sum(word.endswith((",", ".")) for word in words) > 2 * alone


def _words_of(cell: Any, config: Any) -> list[str]:
    """A plain text is divided as the training data were."""
    if as_list(cell) is not None or getattr(config, "words_keep_punctuation", False):
        return as_words(cell)
    return words_in(str(cell or ""))


def _meanings(config: Any) -> dict[str, tuple[str, str]]:
    return read_tags(config.id2label.values(), getattr(config, "outside_tag", OUTSIDE))


TASK = TokenClassification()
