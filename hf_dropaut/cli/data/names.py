"""The usual names of columns."""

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
)
PROMPT_NAMES = ("prompt", "question", "instruction", "input")
CONTEXT_NAMES = ("input", "context")
ANSWER_NAMES = ("completion", "response", "answer", "output")
_OTHERS = ("id", "idx", "index", "image", "img", "tokens", "words", "ner_tags", "messages")
_GROUPS = (*LABEL_NAMES, NUMBER_NAMES, *TEXT_NAMES, *PAIR_NAMES, PROMPT_NAMES, ANSWER_NAMES, _OTHERS)
USUAL_NAMES = frozenset(name for group in _GROUPS for name in group)


def key_of(name: str) -> str:
    """What the spellings of one name share."""
    return "_".join(name.casefold().split())
