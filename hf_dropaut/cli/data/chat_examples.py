"""Finding chats in a table, and tokenising them with labels for the answers alone."""

import warnings
from collections.abc import Sequence
from typing import Any

from hf_dropaut.batches import IGNORED_LABEL
from hf_dropaut.errors import DropAutError

from .chats import with_answers_marked
from .columns import Columns, are_texts, find_column, named, only_column, sample_of
from .files import Table
from .messages import are_messages
from .names import ANSWER_NAMES, CHAT_FIELDS, CONTEXT_NAMES, PROMPT_NAMES
from .settings import DataSettings
from .splits import Split
from .text import TextExamples, shortened, sizes_of


def chat_columns(table: Table, settings: DataSettings) -> Columns | None:
    """A column of whole chats, or those of prompts and answers. None for plain texts."""
    given = (settings.text_column, settings.text_pair_column, settings.label_column)
    prompt, context, answer = (name and find_column(table, name) for name in given)
    free = [name for name in table.names if name not in (prompt, context, answer)]
    extras = tuple(named(free, [CHAT_FIELDS]))
    free = [name for name in free if name not in extras]
    sample = sample_of(table)
    if not answer:
        answers = named(free, [ANSWER_NAMES])
        prompts = named(free, [PROMPT_NAMES]) if answers else []
        chats = [name for name in ([prompt] if prompt else free) if any(map(are_messages, sample[name]))]
        if chats := named(chats, [("messages",)]) or [name for name in chats if name not in (*prompts, *answers)]:
            return Columns("", (only_column(table, "text", chats),), is_chat=True, extras=extras)
        if prompt or not prompts:
            return None
        answer = only_column(table, "label", answers)
        for name in named(free, [("text",)]):  # unless it joins the prompt and the answer, it may be the real input
            if not any(_holds(sample[name], sample[answer]) and _holds(sample[name], sample[p]) for p in prompts):
                return None
    if not prompt:
        others = [name for name in free if name != answer]
        prompts = named(others, [(name,) for name in (*PROMPT_NAMES, "text")])
        prompt = only_column(table, "text", prompts or [name for name in others if are_texts(sample[name])])
        context = context or next((name for name in named(others, [CONTEXT_NAMES]) if name != prompt), None)
    return Columns(answer, tuple(filter(None, (prompt, context))), is_chat=True, extras=extras)


def _holds(wholes: Sequence[Any], parts: Sequence[Any]) -> bool:
    return sum(str(part).strip() in str(whole) for whole, part in zip(wholes, parts, strict=True)) > len(parts) / 2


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
            with split.blaming(position):
                chat = split.columns.chat_of({name: cells[row] for name, cells in rows.items()})
                text, spans = with_answers_marked(tokenizer, chat)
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
