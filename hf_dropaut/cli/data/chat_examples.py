"""Finding chats in a table, and tokenising them with labels for the answers alone."""

import warnings
from collections.abc import Sequence
from typing import Any

from hf_dropaut.batches import IGNORED_LABEL
from hf_dropaut.errors import DropAutError

from .chats import ASSISTANT, as_messages, chat_in, with_answers_marked
from .columns import (
    Columns,
    are_texts,
    column_names,
    find_column,
    named,
    only_column,
    sample_of,
)
from .files import Table
from .names import ANSWER_NAMES, CONTEXT_NAMES, PROMPT_NAMES, key_of
from .settings import DataSettings
from .splits import Split
from .text import TextExamples, check_length, shortened, sizes_of


def chat_columns(table: Table, settings: DataSettings) -> Columns | None:
    """A column of whole chats, or those of prompts and answers. None for plain texts."""
    given = (settings.text_column, settings.text_pair_column, settings.label_column)
    prompt, context, answer = (name and find_column(table, name) for name in given)
    free = [name for name in column_names(table) if name not in (prompt, context, answer)]
    sample = sample_of(table)
    chats = [name for name in column_names(table) if any(map(as_messages, sample[name]))]
    if not answer:
        if prompt:
            return Columns("", (prompt,), is_image=False, is_chat=True) if prompt in chats else None
        if any(key_of(name) == "text" and name not in chats for name in free):
            return None
        whole = [name for name in chats if key_of(name) not in ANSWER_NAMES and _has_answers(sample[name])]
        whole = named(whole, [("messages",)]) or whole
        answers = named(free, [ANSWER_NAMES])
        if whole and not (answers and named(whole, [PROMPT_NAMES])):
            return Columns("", (only_column(table, "text", whole),), is_image=False, is_chat=True)
        if not (answers and named(free, [PROMPT_NAMES])):
            return None
        answer = only_column(table, "label", answers)
    if not prompt:
        others = [name for name in free if name != answer]
        prompts = named(others, [(name,) for name in (*PROMPT_NAMES, "text")])
        prompt = only_column(table, "text", prompts or [name for name in others if are_texts(sample[name])])
        context = context or next((name for name in named(others, [CONTEXT_NAMES]) if name != prompt), None)
    return Columns(answer, tuple(filter(None, (prompt, context))), is_image=False, is_chat=True)


def _has_answers(cells: Sequence[Any]) -> bool:
    return any(message["role"] == ASSISTANT for cell in cells for message in as_messages(cell) or ())


class ChatExamples(TextExamples):
    """Only the tokens of the answers have labels."""

    def __init__(self, split: Split, tokenizer: Any) -> None:
        super().__init__(split, tokenizer)
        unanswered = len(split) - int(self.rows.data["has_answer"].to_numpy().sum())
        self.rows = self.rows.remove_columns("has_answer")
        problem = (
            f"{split.table.origin}: in {unanswered:,} of {len(split):,} rows, the limit of "
            f"{tokenizer.model_max_length} tokens leaves nothing of the answer. Raise --max_length."
        )
        if unanswered == len(split):
            raise DropAutError(problem)
        if unanswered:
            warnings.warn(problem, stacklevel=2)

    @classmethod
    def _encode(cls, split: Split, tokenizer: Any, rows: dict[str, list[Any]], positions: list[int]) -> dict[str, Any]:
        texts = []
        answers = []
        for row, position in enumerate(positions):
            cells = ([rows[name][row] for name in names] for names in (split.columns.inputs, split.columns.answers))
            try:
                text, spans = with_answers_marked(tokenizer, chat_in(*cells))
            except DropAutError as error:
                raise DropAutError(f"{split.where(position)}: {error}") from None
            check_length(split, position, [text])
            texts.append(shortened(tokenizer, text))
            answers.append(spans)
        encoded = tokenizer(texts, add_special_tokens=False, truncation=True, return_attention_mask=False)
        labels = list(map(_answer_labels, encoded.encodings, answers))
        has_answer = [any(label != IGNORED_LABEL for label in row[1:]) for row in labels]
        return {**encoded, **sizes_of(encoded), "labels": labels, "has_answer": has_answer}


def _answer_labels(encoding: Any, answers: Sequence[range]) -> list[int]:
    return [
        token if any(start < span.stop and max(end, start + 1) > span.start for span in answers) else IGNORED_LABEL
        for token, (start, end) in zip(encoding.ids, encoding.offsets, strict=True)
    ]
