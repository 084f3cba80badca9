"""Predicting each token of a text from those before it."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
import transformers as tf
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, pad

from hf_dropaut.batches import IGNORED_LABEL, to_device
from hf_dropaut.errors import DropAutError

from ..data.batching import Batch, Examples
from ..data.columns import Columns, column_names, infer_columns, sample_of
from ..data.files import Table
from ..data.processors import encode
from ..data.settings import DataSettings
from ..data.splits import Reader, Split, Splits
from ..data.text import TextExamples
from .base import Head, Metric, Task

NEW_TOKENS = 20  # the length of the continuation that `predict` writes


class _Texts(Reader):
    def columns(self, table: Table, settings: DataSettings) -> Columns:
        return infer_columns(table, settings, labelled=False)

    def classes(self, table: Table, columns: Columns) -> list[str]:
        return []

    def labels(self, table: Table, columns: Columns, classes: list[str]) -> np.ndarray:
        return np.zeros(len(table.rows), np.int64)


class _Examples(TextExamples):
    @staticmethod
    def _token_labels(encoded: Any, cells: list[Any], labels: np.ndarray) -> dict[str, Any]:
        return {"labels": encoded["input_ids"]}


class CausalLM(Task):
    name, noun, verb = "causal-lm", "language model", "continue"
    reader, names_outputs = _Texts(), False
    heads = {
        "texts": Head(
            tf.AutoModelForCausalLM, tf.MODEL_FOR_CAUSAL_LM_MAPPING, "text-generation", "distilbert/distilgpt2"
        )
    }
    metrics = {"perplexity": Metric("Perplexity", ".2f"), "log_loss": Metric("Log-loss")}

    def recognises(self, config: Any) -> bool:
        return self.is_saved_as(config, "ForCausalLM", "LMHeadModel")

    def suits(self, table: Table, settings: DataSettings) -> bool:
        """Only lines of text, or a column of them that says so."""
        return (
            [name.casefold() for name in column_names(table)] == ["text"]
            and not settings.label_column
            and not _has_tabs(table)
        )

    def examples(self, split: Split, processor: Any, augmentation: Sequence[str]) -> Examples:
        processor.padding_side = "right"  # or padding would shift the positions
        return _Examples(split, processor)

    def configure(self, config: Any, splits: Splits) -> None:
        config.problem_type = None
        if hasattr(config, "is_decoder"):  # without it, BERT and its like would see the token that they predict
            config.is_decoder = True

    def loss(self, model: nn.Module, batch: Batch, smoothing: float) -> Tensor:
        losses, counts = _losses(model, batch, batch["labels"], smoothing)
        return losses.sum() / counts.sum().clamp_min(1)

    def measure(self, model: nn.Module, batch: Batch, samples: int) -> Tensor:
        return torch.stack(_losses(model, batch, batch["labels"]), 1).cpu().double()

    def summarise(self, rows: np.ndarray) -> dict[str, float]:
        loss = float(rows[:, 0].sum() / max(rows[:, 1].sum(), 1))
        return {"perplexity": math.exp(min(loss, 700)), "log_loss": loss}

    def predict(
        self, model: Any, processor: Any, inputs: Sequence[Sequence[Any]], samples: int | None, mean: str
    ) -> Iterator[dict[str, Any]]:
        if samples is not None:
            raise DropAutError("A language model has no Monte Carlo prediction here. Leave out --samples.")
        batch = encode(model.config, processor, inputs)
        limit = getattr(model.config, "max_position_embeddings", None) or math.inf
        for padded, mask in zip(batch["input_ids"], batch["attention_mask"], strict=True):
            ids, perplexity, new = padded[mask.bool()][None].to(model.device), None, []
            if ids.shape[1] > 1:
                loss, count = _losses(model, {"input_ids": ids, "attention_mask": torch.ones_like(ids)}, ids)
                perplexity = float((loss / count).exp())
            prompt = ids[:, :-1] if processor.sep_token_id in ids[0, -1:].tolist() else ids
            if prompt.shape[1] and (room := min(NEW_TOKENS, limit - prompt.shape[1])) > 0:
                options = {"max_new_tokens": room, "do_sample": False, "pad_token_id": processor.pad_token_id}
                new = model.generate(prompt, attention_mask=torch.ones_like(prompt), **options)[0, prompt.shape[1] :]
            yield {"continuation": processor.decode(new, skip_special_tokens=True), "perplexity": perplexity}

    def usage(self, is_image: bool, pairs: bool) -> str:
        return f'"The film", max_new_tokens={NEW_TOKENS}'


def _has_tabs(table: Table) -> bool:
    """On every line, as in a table without a header."""
    return all("\t" in str(text) for column in sample_of(table).values() for text in column if isinstance(text, str))


def _losses(model: nn.Module, batch: Batch, labels: Tensor, smoothing: float = 0.0) -> tuple[Tensor, Tensor]:
    """Each text's summed loss, and the number of tokens that it is over."""
    inputs = to_device(model, {name: batch[name] for name in ("input_ids", "attention_mask")})
    logits = model(**inputs, use_cache=False).logits  # (batch, tokens, vocabulary)
    targets = pad(labels[:, 1:], (0, 1), value=IGNORED_LABEL).to(logits.device)  # shifting the logits would copy them
    losses = cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), reduction="none", label_smoothing=smoothing)
    return losses.view_as(targets).sum(1), (targets != IGNORED_LABEL).sum(1).float()


TASK = CausalLM()
