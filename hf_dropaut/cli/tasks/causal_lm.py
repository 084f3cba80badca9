"""Predicting each token of a text from those before it: all of a plain text, or the answers in a chat."""

import math
import warnings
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
from ..data.chat_examples import ChatExamples, chat_columns
from ..data.chats import (
    ASSISTANT,
    PLAIN_TEMPLATE,
    Message,
    as_messages,
    chat_in,
    prompt_in,
    rendered,
)
from ..data.columns import (
    Columns,
    column_names,
    infer_columns,
    named,
    repeats,
    sample_of,
)
from ..data.files import Table
from ..data.names import LABEL_NAMES, key_of
from ..data.processors import encode, position_limit
from ..data.records import MAX_TEXT_CHARACTERS
from ..data.settings import DataSettings
from ..data.splits import Reader, Split, Splits
from ..data.text import TextExamples
from .base import Head, Metric, Task

NEW_TOKENS = 20  # the length of the continuation that `predict` writes
ANSWER_TOKENS = 256  # and the most that it writes of an answer


class _Texts(Reader):
    """Texts, chats, or prompts with their answers."""

    def columns(self, table: Table, settings: DataSettings) -> Columns:
        return chat_columns(table, settings) or infer_columns(table, settings, labelled=False)

    def classes(self, table: Table, columns: Columns) -> list[str]:
        return []

    def labels(self, table: Table, columns: Columns, classes: list[str]) -> np.ndarray:
        cells = map(table.values, (*columns.inputs, *columns.answers)) if columns.is_chat else ()
        for index, row in enumerate(zip(*cells, strict=True)):
            try:
                chat_in(row[: len(columns.inputs)], row[len(columns.inputs) :])
            except DropAutError as error:
                raise DropAutError(f"{table.where(index)}: {error}") from None
        return np.zeros(len(table.rows), np.int64)


class _Examples(TextExamples):
    @staticmethod
    def _token_labels(encoded: Any, cells: list[Any], labels: np.ndarray) -> dict[str, Any]:
        return {"labels": encoded["input_ids"]}


class CausalLM(Task):
    name, noun, verb = "causal-lm", "language model", "continue"
    reader, names_outputs = _Texts(), False
    writes_text = True
    heads = {
        "texts": Head(
            tf.AutoModelForCausalLM, tf.MODEL_FOR_CAUSAL_LM_MAPPING, "text-generation", "distilbert/distilgpt2"
        )
    }
    metrics = {"perplexity": Metric("Perplexity", ".2f"), "log_loss": Metric("Log-loss")}

    def recognises(self, config: Any) -> bool:
        return self.is_saved_as(config, "ForCausalLM", "LMHeadModel")

    def suits(self, table: Table, settings: DataSettings) -> bool:
        """Chats; prompts with answers that are not classes; lines of text, or a column of them that says so."""
        names = column_names(table)
        if settings.label_column or named(names, LABEL_NAMES):
            return False
        if chat := chat_columns(table, settings):
            return not (chat.label and repeats(sample_of(table)[chat.label]))
        return list(map(key_of, names)) == ["text"]

    def examples(self, split: Split, processor: Any, augmentation: Sequence[str]) -> Examples:
        processor.padding_side = "right"  # or padding would shift the positions
        if not split.columns.is_chat:
            return _Examples(split, processor)
        processor.chat_template = processor.chat_template or PLAIN_TEMPLATE
        return ChatExamples(split, processor)

    def configure(self, config: Any, splits: Splits) -> None:
        config.problem_type = None
        if hasattr(config, "is_decoder"):  # without it, BERT and its like would see the token that they predict
            config.is_decoder = True
        vars(config).pop("answers_prompts", None)
        if splits.train.columns.is_chat:
            config.answers_prompts = True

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
        for row in zip(*inputs, strict=True):
            if _answers_prompts(model.config) or as_messages(row[0]):
                yield {"answer": _answer(model, processor, prompt_in(row))}
            else:
                yield _continuation(model, processor, row)

    def usage(self, is_image: bool, pairs: bool, config: Any = None) -> str:
        prompt = '[{"role": "user", "content": "The question."}]' if _answers_prompts(config) else '"The film"'
        return f"{prompt}, max_new_tokens={NEW_TOKENS}"


def _answers_prompts(config: Any) -> bool:
    """Whether the model was trained on chats, so that a plain text is a prompt to it."""
    return getattr(config, "answers_prompts", False)


def _continuation(model: Any, tokenizer: Any, texts: Sequence[Any]) -> dict[str, Any]:
    ids = encode(model.config, tokenizer, [[text] for text in texts])["input_ids"].to(model.device)
    perplexity = None
    if ids.shape[1] > 1:
        loss, count = _losses(model, {"input_ids": ids, "attention_mask": torch.ones_like(ids)}, ids)
        perplexity = float((loss / count).exp())
    prompt = ids[:, :-1] if tokenizer.sep_token_id in ids[0, -1:].tolist() else ids
    return {"continuation": _generate(model, tokenizer, prompt, NEW_TOKENS), "perplexity": perplexity}


def _answer(model: Any, tokenizer: Any, messages: list[Message]) -> str:
    """To the last thing that the user said. An answer that the chat already has is not shown to the model."""
    while len(messages) > 1 and messages[-1]["role"] == ASSISTANT:
        messages = messages[:-1]
    text = rendered(tokenizer, messages, to_answer=True)
    if len(text) > MAX_TEXT_CHARACTERS:
        raise DropAutError(f"A chat is over the limit of {MAX_TEXT_CHARACTERS:,} characters. Shorten it.")
    ids = tokenizer(text, add_special_tokens=False, verbose=False, return_tensors="pt")["input_ids"]
    if ids.shape[1] >= _positions(model):
        kept = int(_positions(model)) // 2
        warnings.warn(f"A prompt leaves no room for its answer, so only its last {kept} tokens are read.", stacklevel=2)
        ids = ids[:, -kept:]
    ends = np.ravel([] if (own := model.generation_config.eos_token_id) is None else own).tolist()
    ends += [token for token in (tokenizer.eos_token_id, tokenizer.sep_token_id) if token is not None]
    return _generate(model, tokenizer, ids.to(model.device), ANSWER_TOKENS, eos_token_id=ends or None).strip()


def _positions(model: Any) -> float:
    return position_limit(model.config) or math.inf


def _generate(model: Any, tokenizer: Any, prompt: Tensor, tokens: int, **options: Any) -> str:
    """Greedily, for as many `tokens` as there is room for, unless the generation config has a number."""
    room = min(model.generation_config.max_new_tokens or tokens, _positions(model) - prompt.shape[1])
    if not prompt.shape[1] or room < 1:
        return ""
    options |= {"max_new_tokens": room, "do_sample": False, "pad_token_id": tokenizer.pad_token_id}
    written = model.generate(prompt, attention_mask=torch.ones_like(prompt), **options)
    return tokenizer.decode(written[0, prompt.shape[1] :], skip_special_tokens=True)


def _losses(model: nn.Module, batch: Batch, labels: Tensor, smoothing: float = 0.0) -> tuple[Tensor, Tensor]:
    """Each text's summed loss, and the number of tokens that it is over."""
    inputs = to_device(model, {name: batch[name] for name in ("input_ids", "attention_mask")})
    logits = model(**inputs, use_cache=False).logits  # (batch, tokens, vocabulary)
    targets = pad(labels[:, 1:], (0, 1), value=IGNORED_LABEL).to(logits.device)  # shifting the logits would copy them
    losses = cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), reduction="none", label_smoothing=smoothing)
    return losses.view_as(targets).sum(1), (targets != IGNORED_LABEL).sum(1).float()


TASK = CausalLM()
