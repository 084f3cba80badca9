"""Messages and tools, from the forms of OpenAI, ShareGPT and Alpaca into the one that chat templates take."""

import json
from contextlib import suppress
from typing import Any

from hf_dropaut.errors import DropAutError

from .cells import as_list, as_text

Message = dict[str, Any]
SYSTEM, USER, ASSISTANT = "system", "user", "assistant"
_ROLES = {"human": USER, "gpt": ASSISTANT, "model": ASSISTANT, "bot": ASSISTANT}
_BODIES = {"content", "value", "parts", "tool_calls", "function_call"}


def are_messages(cell: Any) -> bool:
    """Whether it is a list of speakers and their words, with a user or an assistant among them."""
    items = as_list(cell) or ()
    if not all(isinstance(item, dict) and _role(item) and _BODIES & item.keys() for item in items):
        return False
    return any(_role(item) in (USER, ASSISTANT, "function_call") for item in items)


def as_messages(cell: Any) -> list[Message]:
    """Each with a role, and a text as its content. Empty for a cell that holds no chat."""
    return list(map(_message, _parsed(cell))) if are_messages(cell) else []


def _role(item: Message) -> str:
    role = str(item.get("role") or item.get("from") or "").strip().lower()
    return _ROLES.get(role, role)


def _message(item: Message) -> Message:
    item = {key: value for key, value in item.items() if value is not None}
    content = item.get("content", item.get("value", item.get("parts")))
    if isinstance(content, list):
        content = "".join(map(_text_of_part, content))
    return item | {"role": _role(item), "content": as_text(content) or ""}


def _text_of_part(part: Any) -> str:
    if isinstance(part, dict) and part.get("type", "text") in ("text", "input_text", "output_text"):
        part = part.get("text", part.get("value", part.get("content")))
    if not isinstance(part, str):
        raise DropAutError("a part of a message holds more than text, such as an image. Delete that part, or the row.")
    return part


def with_standard_calls(message: Message) -> Message:
    """Calls become the assistant's `tool_calls`, with a dictionary of arguments, and results get the role "tool"."""
    if message["role"] in ("observation", "function", "function_response", "function-response"):
        return message | {"role": "tool"}
    if message["role"] == "function_call":
        message = message | {"role": ASSISTANT, "content": "", "tool_calls": message["content"]}
    calls = as_functions(message.get("tool_calls") or message.get("function_call"))
    for function in (call["function"] for call in calls):
        function["arguments"] = _parsed(function.get("arguments") or {})
    others = {key: value for key, value in message.items() if key != "tool_calls"}
    return others | {"tool_calls": calls} if calls else others


def as_functions(cell: Any) -> list[Message]:
    """Tools or calls, each as {"type": "function", "function": {"name": ...}}."""
    found = _parsed(cell) or []
    functions = []
    for item in found if isinstance(found, list) else [found]:
        wrapped = item if isinstance(item, dict) and "function" in item else {"function": item}
        if not (isinstance(wrapped["function"], dict) and wrapped["function"].get("name")):
            raise DropAutError('a tool or its call is not a JSON object with a "name". Correct it, or delete the row.')
        functions.append({"type": "function"} | wrapped)
    return functions


def as_history(cell: Any) -> list[Message]:
    """Earlier turns, given as messages or as pairs of a question and an answer."""
    pairs = as_list(cell or [])
    if pairs is not None and all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        turns = (turn for pair in pairs for turn in zip((USER, ASSISTANT), pair, strict=True))
        return [_message({"role": role, "content": text}) for role, text in turns]
    if not are_messages(cell):
        raise DropAutError("the history is no list of messages or of pairs. Correct it, or rename that column.")
    return as_messages(cell)


def _parsed(cell: Any) -> Any:
    """The JSON in a text. Any other value loses its nulls, since Parquet gives each object the keys of all others."""
    if isinstance(cell, str):
        with suppress(ValueError, RecursionError):
            return json.loads(cell)
    return _without_nulls(as_list(cell) or cell)


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
