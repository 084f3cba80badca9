"""Chats, and prompts with answers, as a language model reads them through its chat template."""

from collections.abc import Sequence
from os.path import commonprefix
from typing import Any

from jinja2 import TemplateError

from hf_dropaut.errors import DropAutError, brief

from .cells import as_list

Message = dict[str, Any]
USER = "user"
ASSISTANT = "assistant"
# For a tokenizer that has no template. It is saved with the model, so that `pipeline()` takes chats too.
PLAIN_TEMPLATE = (
    "{{ bos_token or cls_token or '' }}"
    "{% for message in messages %}"
    "{{ '' if loop.first else '\\n' }}{{ message['role'] | capitalize }}: {{ message['content'] }}"
    "{{ (eos_token or sep_token or '') if message['role'] == 'assistant' else '' }}"
    "{% endfor %}"
    "{{ '\\nAssistant:' if add_generation_prompt else '' }}"
)
PLAIN_TEMPLATE_WORDS = "System: User: Assistant:"
_SHAREGPT_ROLES = {"human": USER, "gpt": ASSISTANT}


def as_messages(cell: Any) -> list[Message] | None:
    """A list of roles and contents, also in ShareGPT's words. None for any other cell."""
    items = as_list(cell)
    if not items or not all(isinstance(item, dict) and (item.get("role") or item.get("from")) for item in items):
        return None
    return list(map(_message, items))


def _message(item: Message) -> Message:
    role = str(item.get("role") or item["from"]).lower()
    content = item.get("content", item.get("value"))
    if isinstance(content, list):
        if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
            raise DropAutError("a message holds more than text, such as an image. Delete that part, or the row.")
        content = "".join(part["text"] for part in content)
    others = {key: value for key, value in item.items() if value is not None and key not in ("from", "value")}
    return others | {"role": _SHAREGPT_ROLES.get(role, role), "content": "" if content is None else str(content)}


def prompt_in(cells: Sequence[Any]) -> list[Message]:
    """The chat in the first cell, or else the cells as the paragraphs of one message from the user."""
    texts = (str(cell).strip() for cell in cells if cell is not None)
    return as_messages(cells[0]) or [{"role": USER, "content": "\n\n".join(filter(None, texts))}]


def chat_in(inputs: Sequence[Any], answers: Sequence[Any]) -> list[Message]:
    """A chat to train on, from a row's input cells and its cell of answers, if it has one."""
    messages = prompt_in(inputs)
    for cell in answers:
        text = "" if cell is None else str(cell).strip()
        messages += as_messages(cell) or [{"role": ASSISTANT, "content": text}]
    if not any(said["role"] == ASSISTANT and (said["content"] or "tool_calls" in said) for said in messages[1:]):
        raise DropAutError("there is no answer to learn. Fill in the assistant's, or delete the row.")
    return messages


def rendered(tokenizer: Any, messages: Sequence[Message], *, to_answer: bool = False) -> str:
    template = None if tokenizer.chat_template else PLAIN_TEMPLATE
    try:
        return tokenizer.apply_chat_template(
            list(messages), chat_template=template, tokenize=False, add_generation_prompt=to_answer
        )
    except TemplateError as error:
        raise DropAutError(f"the model's chat template refuses this chat ({brief(error)}). Change its roles.") from None


def with_answers_marked(tokenizer: Any, messages: Sequence[Message]) -> tuple[str, list[range]]:
    """The chat's text, and the characters that the assistant writes, each answer with the end of its turn."""
    text = rendered(tokenizer, messages)
    spans = []
    for turn, message in enumerate(messages):
        if turn == 0 or message["role"] != ASSISTANT:
            continue
        start = len(commonprefix([rendered(tokenizer, messages[:turn], to_answer=True), text]))  # noqa: RUF071
        so_far = rendered(tokenizer, messages[: turn + 1])
        if text.startswith(so_far):
            spans.append(range(start, len(so_far)))
            continue
        # Some templates write the last turn differently, and leave out the reasoning of earlier ones.
        answer = message["content"].rpartition("</think>")[2].strip()
        found = text.find(answer, start)
        if found < 0:
            raise DropAutError(f"the model's chat template leaves out message {turn + 1}. Split the chat there.")
        spans.append(range(start, found + len(answer) + 1))
    return text, spans
