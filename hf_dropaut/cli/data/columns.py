"""Which column is the label and which are the inputs."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from datasets import ClassLabel, Image

from hf_dropaut.errors import DropAutError, brief, first_few

from .cells import as_words, is_blank
from .chats import Chat, chat_in
from .files import Table
from .formats import LINES, SHEET, TABLE
from .headers import NUMBER
from .image_folders import IMAGE_SUFFIXES
from .messages import as_messages
from .names import LABEL_NAMES, NUMBER_NAMES, PAIR_NAMES, TEXT_NAMES, key_of
from .settings import DataSettings

_SAMPLE_ROWS = 200
_FEWEST_SAMPLE_ROWS = 20  # where they are very large


@dataclass(frozen=True)
class Columns:
    label: str  # empty if the task has none
    inputs: tuple[str, ...]  # one image column, or one or two text columns
    is_image: bool = False
    more_labels: tuple[str, ...] = ()  # if each label has its own column
    are_words: bool = False  # the text is a list of words
    tag_names: tuple[str, ...] = ()  # if the user names tags that are numbers
    is_chat: bool = False  # the input is a chat, or a prompt whose answer is the label
    extras: tuple[str, ...] = ()  # a chat's system prompt, history and tools

    @property
    def answers(self) -> tuple[str, ...]:
        """The column of a language model's answers, if there is one."""
        return (self.label,) if self.is_chat and self.label else ()

    def in_table(self, table: Table) -> "Columns":
        """The same columns as another file spells them."""
        inputs = tuple(find_column(table, name) for name in self.inputs)
        more = tuple(find_column(table, name) for name in self.more_labels)
        label = self.label and find_column(table, self.label)
        extras = tuple(named(table.names, [list(map(key_of, self.extras))]))
        return replace(self, label=label, inputs=inputs, more_labels=more, extras=extras)

    def chat_of(self, row: Mapping[str, Any]) -> Chat:
        extras = {name: row[name] for name in self.extras}
        return chat_in([row[name] for name in self.inputs], [row[name] for name in self.answers], extras)

    def text_of(self, cell: Any) -> str:
        """An input cell as text. A missing text is an empty one."""
        if self.are_words:
            return " ".join(as_words(cell))
        if self.is_chat and (messages := as_messages(cell)):
            return "\n".join(f"{message['role']}: {message['content']}" for message in messages)
        return "" if cell is None else str(cell).strip()


def infer_columns(table: Table, settings: DataSettings, *, labelled: bool = True) -> Columns:
    """The columns that the flags name, and the others where only one reading is possible."""
    given = (settings.label_column, settings.image_column, settings.text_column, settings.text_pair_column)
    label, image, text, pair = (name and find_column(table, name) for name in given)
    free = [name for name in table.names if name not in (label, image, text, pair)]
    sample = sample_of(table)
    label = (label or only_column(table, "label", _label_candidates(table, free, sample))) if labelled else ""
    unused_labels = named(free, LABEL_NAMES) if not labelled and len(free) > 1 else []
    free = [name for name in free if name != label and name not in unused_labels]
    images = [name for name in free if isinstance(table.rows.features[name], Image) or _are_paths(sample[name])]
    if image or (images and not text and not pair):
        return Columns(label, (image or only_column(table, "image", images),), is_image=True)
    by_key = {key_of(name): name for name in free}
    pairs = [(by_key[a], by_key[b]) for a, b in PAIR_NAMES if a in by_key and b in by_key]
    if len(pairs) == 1 and not text and not pair:
        return Columns(label, pairs[0])
    texts = named(free, TEXT_NAMES) or [name for name in free if are_texts(sample[name])]
    text = text or only_column(table, "text", texts)
    if all(map(is_blank, table.values(text))):
        raise DropAutError(f"{table.origin}: column {text!r} is empty in every row. Name another with --text_column.")
    return Columns(label, (text, pair) if pair else (text,))


def listed(names: Sequence[str]) -> str:
    return first_few([repr(name[:40]) for name in names], 10)


def find_column(table: Table, wanted: str) -> str:
    names = table.names
    matches = [wanted] if wanted in names else [name for name in names if key_of(name) == key_of(wanted)]
    if len(matches) != 1:
        raise DropAutError(
            f"{table.origin} has no column {wanted!r}. Its columns are {listed(names)}.{header_advice(table)}"
        )
    return matches[0]


def header_advice(table: Table) -> str:
    """For an error that may come from how the first row was read."""
    if table.layout == LINES:
        return " It was read as one text per line. To change that, pass --txt_format table or conll."
    if table.layout in (TABLE, SHEET) and table.is_numbered:
        first = [f"{name} is {brief(table.rows[0][name], 25)!r}" for name in table.names]
        return f" With no header (see --header), its columns are numbered. In the first row, {first_few(first, 6)}."
    return ""


def only_column(table: Table, kind: str, candidates: Sequence[str]) -> str:
    if len(candidates) != 1:
        raise DropAutError(
            f"{table.origin}: cannot tell which of {listed(candidates or table.names)} is the {kind} column. "
            f"Name it with --{kind}_column.{header_advice(table)}"
        )
    return candidates[0]


def sample_of(table: Table) -> dict[str, list[Any]]:
    """Rows from all over the table, which may be sorted by class."""
    if not len(table.rows):
        raise DropAutError(f"{table.origin} has no data rows.")
    size = min(_SAMPLE_ROWS, max(_FEWEST_SAMPLE_ROWS, 8 * table.batch_size))
    spread = range(0, len(table.rows), max(1, len(table.rows) // size))
    return table.rows.with_format("arrow")[list(spread)].to_pydict()


def named(free: Sequence[str], groups: Sequence[Collection[str]]) -> list[str]:
    return next(filter(None, ([name for name in free if key_of(name) in group] for group in groups)), [])


def _label_candidates(table: Table, free: Sequence[str], sample: dict[str, list[Any]]) -> list[str]:
    return (
        named(free, LABEL_NAMES)
        or [name for name in free if isinstance(table.rows.features[name], ClassLabel)]
        or ([name for name in free if repeats(sample[name])] if len(free) > 1 else list(free))
        or named(free, [NUMBER_NAMES])
    )


def repeats(values: Sequence[Any]) -> bool:
    """As classes do."""
    return 1 < len(set(map(str, values))) <= len(values) / 2


def _are_paths(values: list[Any]) -> bool:
    filled = [value for value in values if value]
    return bool(filled) and all(isinstance(v, str) and v.strip().lower().endswith(IMAGE_SUFFIXES) for v in filled)


def are_texts(values: list[Any]) -> bool:
    return any(isinstance(value, str) and value.strip() and not NUMBER.fullmatch(value.strip()) for value in values)
