"""Predicting each token of a text from those before it: all of a plain text, or the answers in a chat."""

import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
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
from ..data.chats import PLAIN_TEMPLATE, Chat, end_of_turn, prompt_in, rendered
from ..data.columns import Columns, infer_columns, named, repeats, sample_of
from ..data.files import Table
from ..data.formats import LINES
from ..data.messages import ASSISTANT, are_messages
from ..data.names import key_of
from ..data.processors import encode, position_limit
from ..data.records import check_length
from ..data.settings import DataSettings
from ..data.splits import Reader, Split, Splits
from ..data.text import TextExamples
from .base import Head, Inputs, Metric, Predictions, Task, quoted
from .labelled_lines import refuse_labelled_lines

NEW_TOKENS = 20  # the length of the continuation that `predict` writes
ANSWER_TOKENS = 256  # and the most that it writes of an answer


class _Texts(Reader):
    """Texts, chats, or prompts with their answers."""

    def columns(self, table: Table, settings: DataSettings) -> Columns:
        return chat_columns(table, settings) or infer_columns(table, settings, labelled=False)

    def classes(self, table: Table, columns: Columns) -> list[str]:
        return []

    def labels(self, table: Table, columns: Columns, classes: list[str]) -> np.ndarray:
        names = (*columns.inputs, *columns.answers, *columns.extras) if columns.is_chat else ()
        for index, cells in enumerate(zip(*map(table.values, names), strict=True)):
            with table.blaming(index):
                columns.chat_of(dict(zip(names, cells, strict=True)))
        return np.zeros(len(table.rows), np.int64)


class _Examples(TextExamples):
    @staticmethod
    def _token_labels(encoded: Any, cells: list[Any], labels: np.ndarray) -> dict[str, Any]:
        return {"labels": encoded["input_ids"]}


class CausalLM(Task):
    name, noun, verb = "causal-lm", "language model", "continue"
    reader, names_outputs = _Texts(), False
    class_suffixes = ("ForCausalLM", "LMHeadModel")
    writes_text = True
    heads = {
        "texts": Head(
            tf.AutoModelForCausalLM, tf.MODEL_FOR_CAUSAL_LM_MAPPING, "text-generation", "distilbert/distilgpt2"
        )
    }
    metrics = {"perplexity": Metric("Perplexity", ".2f"), "log_loss": Metric("Log-loss")}

    def suits(self, table: Table, settings: DataSettings) -> bool:
        """Chats; prompts with answers that are not classes; lines of text, or a column of them that says so."""
        if settings.label_column or named(table.names, [("label", "labels")]):
            return False
        chat = chat_columns(table, settings)
        if chat is None:
            return list(map(key_of, table.names)) == ["text"]
        return not chat.label or bool(chat.extras) or not repeats(sample_of(table)[chat.label])

    def check_inferred(self, table: Table, settings: DataSettings) -> None:
        if table.layout == LINES and not settings.txt_format:
            refuse_labelled_lines(table)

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

    def prepare(self, model: Any, processor: Any) -> None:
        if _answers_prompts(model.config):
            model.generation_config.eos_token_id = _ends_of_answer(model, processor)

    def target_of(self, batch: Batch, classes: Sequence[str], processor: Any) -> str:
        labels = batch["labels"][0]
        is_learned = labels != IGNORED_LABEL
        return "learns all of it" if is_learned.all() else f"learns {quoted(processor.decode(labels[is_learned]))}"

    def loss(self, model: nn.Module, batch: Batch, smoothing: float) -> Tensor:
        losses, counts = _losses(model, batch, batch["labels"], smoothing)
        return losses.sum() / counts.sum().clamp_min(1)

    def measure(self, model: nn.Module, batch: Batch, samples: int) -> Tensor:
        return torch.stack(_losses(model, batch, batch["labels"]), 1).cpu().double()

    def summarise(self, rows: np.ndarray) -> dict[str, float]:
        loss = float(rows[:, 0].sum() / max(rows[:, 1].sum(), 1))
        return {"perplexity": math.exp(min(loss, 700)), "log_loss": loss}

    def inputs_of(self, config: Any, rows: Sequence[Mapping[str, Any]], names: Sequence[str]) -> list[list[Any]]:
        """A prompt comes with its row's system prompt, history and tools."""
        if not (_answers_prompts(config) or any(are_messages(row.get(names[0])) for row in rows)):
            return super().inputs_of(config, rows, names)
        others = ({name: cell for name, cell in row.items() if name not in names} for row in rows)
        return [[prompt_in(list(map(row.get, names)), rest) for row, rest in zip(rows, others, strict=True)]]

    def predict(self, model: Any, processor: Any, inputs: Inputs, samples: int | None, mean: str) -> Predictions:
        if samples is not None:
            raise DropAutError("--samples does not apply to a language model. Leave it out.")
        for row in zip(*inputs, strict=True):
            if isinstance(row[0], Chat):
                yield {"answer": _answer(model, processor, row[0])}
            elif _answers_prompts(model.config) or are_messages(row[0]):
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


def _answer(model: Any, tokenizer: Any, chat: Chat) -> str:
    """To the last thing that the user said. An answer that the chat already has is not shown to the model."""
    messages = chat.messages
    while len(messages) > 1 and messages[-1]["role"] == ASSISTANT:
        messages = messages[:-1]
    text = rendered(tokenizer, replace(chat, messages=messages), to_answer=True)
    check_length(text)
    ids = tokenizer(text, add_special_tokens=False, verbose=False, return_tensors="pt")["input_ids"]
    if ids.shape[1] >= _positions(model):
        kept = int(_positions(model)) // 2
        warnings.warn(f"A prompt leaves no room for its answer, so only its last {kept} tokens are read.", stacklevel=2)
        ids = ids[:, -kept:]
    return _generate(model, tokenizer, ids.to(model.device), ANSWER_TOKENS, _ends_of_answer(model, tokenizer)).strip()


def _ends_of_answer(model: Any, tokenizer: Any) -> list[int] | None:
    """The tokens at which an answer stops. A base model's own is only the end of a text."""
    own = model.generation_config.eos_token_id
    ends = [*(own if isinstance(own, list) else [own]), tokenizer.eos_token_id, tokenizer.sep_token_id]
    return [token for token in dict.fromkeys([*ends, end_of_turn(tokenizer)]) if token is not None] or None


def _positions(model: Any) -> float:
    return position_limit(model.config) or math.inf


def _generate(model: Any, tokenizer: Any, prompt: Tensor, tokens: int, ends: list[int] | None = None) -> str:
    """Greedily, for as many `tokens` as there is room for, unless the generation config has a number."""
    room = min(model.generation_config.max_new_tokens or tokens, _positions(model) - prompt.shape[1])
    if not prompt.shape[1] or room < 1:
        return ""
    options = {"max_new_tokens": room, "do_sample": False, "pad_token_id": tokenizer.pad_token_id}
    options |= {"eos_token_id": ends} if ends else {}
    written = model.generate(prompt, attention_mask=torch.ones_like(prompt), **options)[0, prompt.shape[1] :].tolist()
    return tokenizer.decode([token for token in written if token not in (ends or ())], skip_special_tokens=True)


def _losses(model: nn.Module, batch: Batch, labels: Tensor, smoothing: float = 0.0) -> tuple[Tensor, Tensor]:
    """Each text's summed loss, and the number of tokens that it is over."""
    inputs = to_device(model, {name: batch[name] for name in ("input_ids", "attention_mask")})
    logits = model(**inputs, use_cache=False).logits  # (batch, tokens, vocabulary)
    targets = pad(labels[:, 1:], (0, 1), value=IGNORED_LABEL).to(logits.device)  # shifting the logits would copy them
    losses = cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), reduction="none", label_smoothing=smoothing)
    return losses.view_as(targets).sum(1), (targets != IGNORED_LABEL).sum(1).float()


TASK = CausalLM()
