"""Chats, as a language model reads them through its chat template, and the parts of them that it learns."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from os.path import commonprefix
from typing import Any

from jinja2 import TemplateError
from transformers.utils.chat_template_utils import render_jinja_template

from hf_dropaut.errors import DropAutError, brief

from .cells import as_text
from .messages import ASSISTANT, SYSTEM, USER, Message, as_functions, as_history, as_messages, with_standard_calls
from .names import CHAT_FIELDS, key_of

# For a tokenizer that has no template. It is saved with the model, so that `pipeline()` takes chats too.
PLAIN_TEMPLATE = (
    "{{ bos_token or cls_token or '' }}{{ 'Tools: ' ~ tools | tojson ~ '\\n' if tools else '' }}"
    "{% for message in messages %}"
    "{{ '' if loop.first else '\\n' }}{{ message['role'] | capitalize }}: {{ message['content'] }}"
    "{% for call in message['tool_calls'] or [] %}{{ call['function'] | tojson }}{% endfor %}"
    "{{ (eos_token or sep_token or '') if message['role'] == 'assistant' else '' }}"
    "{% endfor %}"
    "{{ '\\nAssistant:' if add_generation_prompt else '' }}"
)
_MARK = "hfdropautmark"  # put in place of a message's words, to see where a template writes them
_QUESTION = {"role": USER, "content": "?"}
_MARKED_ANSWER = {"role": ASSISTANT, "content": _MARK}
Render = Callable[..., tuple[str, list[range]]]  # `_render`, given all but the messages


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    tools: list[Message] | None = None


def prompt_in(inputs: Sequence[Any], others: Mapping[str, Any] | None = None) -> Chat:
    """The chat in the first cell, or else one question with a paragraph for each. `others` is the rest of the row."""
    fields = {CHAT_FIELDS.get(key_of(name)): cell for name, cell in (others or {}).items() if cell}
    question = {"role": USER, "content": "\n\n".join(filter(None, map(_stripped, inputs)))}
    messages = as_history(fields.get("history")) + (as_messages(inputs[0]) or [question])
    if "system" in fields and messages[0]["role"] != SYSTEM:
        messages.insert(0, {"role": SYSTEM, "content": _stripped(fields["system"])})
    return Chat(list(map(with_standard_calls, messages)), as_functions(fields.get("tools")) or None)


def chat_in(inputs: Sequence[Any], answers: Sequence[Any], others: Mapping[str, Any] | None = None) -> Chat:
    """A chat to train on, from a row's input cells and its cell of answers, if it has one."""
    chat = prompt_in(inputs, others)
    for cell in answers:
        reply = list(map(with_standard_calls, as_messages(cell)))
        if reply[: len(chat.messages)] == chat.messages:  # it repeats the prompt
            reply = reply[len(chat.messages) :]
        is_reply = reply and reply[0]["role"] == ASSISTANT  # any other JSON is the answer's text
        chat.messages.extend(reply if is_reply else [{"role": ASSISTANT, "content": _stripped(cell)}])
    if not any(_is_learned(said) and (said["content"] or "tool_calls" in said) for said in chat.messages[1:]):
        raise DropAutError("there is no answer to learn, or its weight is 0. Give the row one, or delete it.")
    return chat


def _stripped(cell: Any) -> str:
    return (as_text(cell) or "").strip()


def _is_learned(message: Message) -> bool:
    return message["role"] == ASSISTANT and str(message.get("weight")) not in ("0", "0.0", "False")


def rendered(tokenizer: Any, chat: Chat, *, to_answer: bool = False) -> str:
    """Without a tokenizer, by the plain template."""
    render = partial(_render, tokenizer, _own_template(tokenizer, chat.tools), chat.tools)
    return render(_with_system_prompt_kept(render, chat.messages), to_answer=to_answer)[0]


def with_answers_marked(tokenizer: Any, chat: Chat) -> tuple[str, list[range]]:
    """The chat's text, and the characters to learn: the answers, with their tool calls and their ends of turn."""
    template = _training_template(tokenizer, chat.tools)
    render = partial(_render, tokenizer, template, chat.tools)
    messages = _with_system_prompt_kept(render, chat.messages)

    def mark(messages: list[Message]) -> tuple[str, list[range]]:
        text, spans = render(messages)
        turns = [turn for turn, message in enumerate(messages) if message["role"] == ASSISTANT]
        locate = partial(_locate, render, messages, text, _frame(tokenizer, template))
        if not spans:  # the template does not mark them
            return text, [locate(turn) for turn in turns if _is_learned(messages[turn])]
        for rejected in (locate(turn) for turn in turns if not _is_learned(messages[turn])):
            spans = [span for span in spans if span.stop <= rejected.start or span.start >= rejected.stop]
        return text, spans

    _check_marking(messages, mark)
    return mark(messages)


def end_of_turn(tokenizer: Any) -> int | None:
    """The token that ends an answer, if one token does."""
    ids = tokenizer.encode(_frame(tokenizer, _training_template(tokenizer))[1].strip(), add_special_tokens=False)
    return ids[-1] if len(ids) == 1 or (ids and ids[-1] in tokenizer.added_tokens_decoder) else None


def _own_template(tokenizer: Any, tools: Any) -> str:
    return tokenizer.get_chat_template(tools=tools) if getattr(tokenizer, "chat_template", None) else PLAIN_TEMPLATE


def _training_template(tokenizer: Any, tools: Any = None) -> str:
    """TRL's version of the tokenizer's template, which marks the answers, if TRL knows that template."""
    from trl import get_training_chat_template

    own = _own_template(tokenizer, tools)
    if own == tokenizer.chat_template:
        with suppress(ValueError):
            return get_training_chat_template(tokenizer, require_prefix_preservation=False) or own
    return own


def _render(
    tokenizer: Any, template: str, tools: Any, messages: list[Message], *, to_answer: bool = False
) -> tuple[str, list[range]]:
    """The text, and the characters that the template marks as the assistant's, if it marks any."""
    has_marks = "endgeneration" in template
    special = getattr(tokenizer, "special_tokens_map", {})
    options = {"chat_template": template, "add_generation_prompt": to_answer, "return_assistant_tokens_mask": has_marks}
    try:
        texts, spans = render_jinja_template([messages], tools, **options, **special)
    except (TemplateError, TypeError, ValueError, LookupError) as error:
        raise DropAutError(f"the model's chat template refuses this chat ({brief(error)}). Change the chat.") from None
    return texts[0], [range(*span) for span in spans[0]] if has_marks else []


def _with_system_prompt_kept(render: Render, messages: list[Message]) -> list[Message]:
    """Where the template would drop or refuse a system prompt, it goes before the first question."""
    if [message["role"] for message in messages[:2]] != [SYSTEM, USER]:
        return messages
    system, question, *rest = messages
    with suppress(DropAutError):
        if _MARK in render([system | {"content": _MARK}, _QUESTION, {"role": ASSISTANT, "content": "!"}])[0]:
            return messages
    return [question | {"content": f"{system['content']}\n\n{question['content']}".strip()}, *rest]


@lru_cache(maxsize=2)
def _frame(tokenizer: Any, template: str) -> tuple[str, str]:
    """What the model writes before an answer's words, and after them up to the token that ends its turn."""
    render = partial(_render, tokenizer, template, None)
    before, _, after = render([_QUESTION, _MARKED_ANSWER])[0].partition(_MARK)
    opening = before[_shared(before, render([_QUESTION], to_answer=True)[0]) :]
    tokens = [token for token in tokenizer.get_added_vocab() if token.strip() and token in after]
    ends = [after.index(token) + len(token) for token in tokens]
    return opening, after[: min(ends, default=len(after))]


def _locate(render: Render, messages: list[Message], text: str, frame: tuple[str, str], turn: int) -> range:
    """An answer's place in `text`: all that changes when a mark replaces the answer, with its frame."""
    opening, ending = frame
    before, _, after = render([*messages[:turn], _MARKED_ANSWER, *messages[turn + 1 :]])[0].partition(_MARK)
    after = after[_shared(after, ending) :]
    return range(_shared(before.removesuffix(opening), text), len(text) - _shared(after[::-1], text[::-1]))


def _shared(first: str, second: str) -> int:
    return len(commonprefix([first, second]))  # noqa: RUF071


def _check_marking(messages: list[Message], mark: Callable[[list[Message]], tuple[str, list[range]]]) -> None:
    """Read what would be learned, with marks in place of the others' words, since an answer may repeat those."""
    others = [turn for turn, said in enumerate(messages) if said["content"] and not _is_learned(said)]
    marks = {turn: f"hfdropaut{turn}x" for turn in others}
    text, spans = mark([said | {"content": marks.get(turn, said["content"])} for turn, said in enumerate(messages)])
    learned = "".join(text[span.start : span.stop] for span in spans)
    for turn, message in enumerate(messages):
        names = [call["function"]["name"] for call in message.get("tool_calls", ())]
        words = names or message["content"].rpartition("</think>")[2].split()[:1]
        if turn in marks and marks[turn] in learned:
            problem = "cannot keep an answer apart from"
        elif turn in marks and marks[turn] not in text:
            problem = "leaves out"
        elif _is_learned(message) and not all(word in learned for word in words):
            problem = "leaves out the tool call in" if names else "leaves out"
        else:
            continue
        raise DropAutError(
            f"the model's chat template {problem} message {turn + 1}, of the role {message['role'][:40]!r}. "
            "Take that message out, or use a model whose template writes such chats."
        )
