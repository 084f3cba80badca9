"""The usual names of columns and of splits."""

import re

# Each group is tried in turn, and counts only if exactly one of its names is present.
LABEL_NAMES = (("fine_label",), ("label", "labels"), ("class", "target", "category", "sentiment"))
NUMBER_NAMES = ("score", "rating", "value", "tags")
TEXT_NAMES = (("text",), ("sentence", "review", "comment", "message", "tweet"))
PAIR_NAMES = (
    ("text", "text_pair"),
    ("text1", "text2"),
    ("text_a", "text_b"),
    ("sentence1", "sentence2"),
    ("question1", "question2"),
    ("question", "sentence"),
    ("premise", "hypothesis"),
    ("query", "passage"),
    ("query", "document"),
)
PROMPT_NAMES = ("prompt", "question", "instruction", "input")
CONTEXT_NAMES = ("input", "context")
ANSWER_NAMES = ("completion", "response", "answer", "output")
CHAT_FIELDS = dict(system="system", system_prompt="system", history="history", tools="tools", functions="tools")  # noqa: C408
SPLIT_NAMES = {"train": ("train", "training"), "validation": ("validation", "valid", "val", "dev"), "test": ("test",)}
_OTHERS = ("id", "idx", "index", "image", "img", "tokens", "words", "ner_tags", "tag", "pos", "upos", "messages")
_GROUPS = (*LABEL_NAMES, NUMBER_NAMES, *TEXT_NAMES, *PAIR_NAMES, PROMPT_NAMES, ANSWER_NAMES, _OTHERS)
USUAL_NAMES = frozenset(name for group in _GROUPS for name in group)


def key_of(name: str) -> str:
    """What the spellings of one name share."""
    return "_".join(name.casefold().split())


def split_named_by(folder: str) -> str | None:
    """As in Testing, seg_train or ValSet."""
    word = re.sub(r"^.*[^a-z](?=train|val|dev|test)|(ing)?[^a-z]*(set|data|images)?$", "", folder.lower())
    return next((split for split, names in SPLIT_NAMES.items() if word in names), None)
