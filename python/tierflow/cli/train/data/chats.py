"""Renders a conversation with a chat template, and finds its answers in the text.

A template is a program, and few of them say where an answer lies or what they have left out. So
both are learnt by rendering again: the conversation up to a message, or with a mark in a message.
"""

import copy
import json
import os
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase

from tierflow.cli.errors import CommandError, reason
from tierflow.cli.train.data.shapes import REASONING, Chat, Message

Span = tuple[int, int]  # Of characters.

# A turn ends with the model's own end token, so that generation stops whatever its vocabulary.
CHATML = """\
{{- bos_token if bos_token and bos_token != '<|im_start|>' and bos_token != eos_token else '' }}
{%- if tools %}{{ '<|im_start|>tools\\n' ~ tools | tojson ~ eos_token ~ '\\n' }}{% endif %}
{%- for message in messages %}
{{- '<|im_start|>' ~ message.role ~ '\\n' }}
{%- set thought = message.reasoning_content or message.reasoning or message.thinking %}
{%- if thought %}{{ '<think>' ~ thought ~ '</think>' }}{% endif %}
{{- message.content }}
{%- for call in message.tool_calls or [] %}
{{- '<tool_call>' ~ {'name': call.function.name, 'arguments': call.function.arguments} | tojson }}
{{- '</tool_call>' }}
{%- endfor %}
{{- eos_token ~ '\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"""

_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython", "environment")
_MARK = "QZXMARK"
_REMEDY = "pass --chat-template chatml, or a file with a template that holds it"


def template_named(name: str) -> str:
    """What `--chat-template` stands for."""
    if name == "chatml":
        return CHATML
    try:
        text = Path(name).expanduser().read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise CommandError(
            f"cannot read {name}: {reason(error)}; --chat-template takes a Jinja file, or chatml"
        ) from error
    if ("{%" not in text and "{{" not in text) or name.lower().endswith(".json"):
        raise CommandError(f"{name} is not a Jinja template; check --chat-template")
    return text


class Template:
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder.values()
        special = {one.content for one in added if one.special} | {*tokenizer.all_special_tokens}
        names = "|".join(map(re.escape, sorted(special, key=len, reverse=True))) or "(?!)"
        self._special = re.compile(rf"(?:{names})\s*")

    def render(self, chat: Chat, with_spans: bool) -> tuple[str, list[Span]]:
        for number, message in enumerate(chat.messages if with_spans else (), 1):
            # It might be another name for the assistant, whose answer would then not be learnt.
            if message["role"] not in _ROLES:
                raise CommandError(
                    f"{chat.where}, message {number}: the role {message['role'][:40]!r} is none of "
                    f"{', '.join(_ROLES)}; rename it, or pass --loss-on all"
                )
        if not self._tokenizer.chat_template:
            if chat.is_instruction and not chat.tools:
                return self._as_instructions(chat)
            raise CommandError(
                f"{chat.where} holds chat messages, but the model's tokenizer has no chat "
                f"template; {_REMEDY}"
            )
        text = self._text(chat, chat.messages)
        self._check_whole(chat, text)
        return text, [self._span(chat, n, text) for n in chat.answers if with_spans]

    def _as_instructions(self, chat: Chat) -> tuple[str, list[Span]]:
        text, spans = "", []
        for number, message in enumerate(chat.messages):
            if message["role"] == "assistant":
                text += "### Response:\n"
                answer = message["content"] + (self._tokenizer.eos_token or "")
                spans += [(len(text), len(text) + len(answer))] * (number in chat.answers)
                text += answer
            else:
                text += "### Instruction:\n" * (message["role"] == "user")
                text += f"{message['content']}\n\n"
        return text, spans

    def _text(self, chat: Chat, messages: list[Message], prompt: bool = False) -> str:
        def apply(messages: list[Message]) -> Any:
            return self._tokenizer.apply_chat_template(
                messages, tools=chat.tools, tokenize=False, add_generation_prompt=prompt
            )

        try:
            try:
                return str(apply(messages))
            except TypeError:  # It joins the arguments of a call to other text.
                return str(apply(_with_arguments_as_text(messages)))
        # A template can raise whatever Python does.
        except Exception as error:
            raise CommandError(
                f"{chat.where}: the chat template refuses this conversation ({reason(error)}); "
                f"change the row, or {_REMEDY}"
            ) from error

    def _check_whole(self, chat: Chat, text: str) -> None:
        messages, tools = copy.deepcopy((chat.messages, chat.tools))
        places = list(_places(messages, tools or []))
        for number, (_, holder, key) in enumerate(places):
            holder[key] = f"{holder.get(key, '').rstrip()}{_MARK}{number}Q"
        marked = self._text(replace(chat, tools=tools), messages)
        lost = [what for n, (what, _, _) in enumerate(places) if f"{_MARK}{n}Q" not in marked]
        # Some templates cut out what stands between think tags.
        lost += [
            f"part of message {number}"
            for number, message in enumerate(chat.messages, 1)
            if not _holds(text, message["content"])
        ]
        if lost:
            raise CommandError(f"{chat.where}: the chat template drops {lost[0]}; {_REMEDY}")

    def _span(self, chat: Chat, number: int, text: str) -> Span:
        """From the end of the assistant's header to the end of the token that closes its turn."""
        messages = chat.messages
        if number == 0:  # No template renders the header alone.
            start = len(_common(text, self._text(chat, _marked(messages, 0, at_start=True))))
        elif text.startswith(prompt := self._text(chat, messages[:number], prompt=True)):
            start = len(prompt)
        else:
            marked = _marked(messages, number - 1)
            rest, header = (
                self._after_mark(chat, marked),
                self._after_mark(chat, marked[:number], True),
            )
            start = len(text) - len(rest) + len(_common(rest, header))

        is_last = number == len(messages) - 1
        if is_last or text.startswith(so_far := self._text(chat, messages[: number + 1])):
            end = len(text if is_last else so_far)
        else:
            marked = _marked(messages, number)
            rest, last = (
                self._after_mark(chat, marked),
                self._after_mark(chat, marked[: number + 1]),
            )
            closing = len(_common(rest, last))
            ends = [found.end() for found in self._special.finditer(rest)]
            closing = max(
                (one for one in ends if one <= closing), default=min(ends, default=closing)
            )
            end = len(text) - len(rest) + closing
        if not 0 <= start < end <= len(text):
            raise CommandError(
                f"{chat.where}: cannot tell where the chat template puts message {number + 1}; "
                "pass another --chat-template, or --loss-on all"
            )
        return start, end

    def _after_mark(self, chat: Chat, messages: list[Message], prompt: bool = False) -> str:
        return self._text(chat, messages, prompt).rpartition(_MARK)[2]


def _places(messages: list[Message], tools: list[Any]) -> Iterator[tuple[str, dict[str, Any], str]]:
    """Where a mark for each part of a conversation goes."""
    for number, message in enumerate(messages, 1):
        if message["content"].strip():
            yield f"message {number} ({message['role']})", message, "content"
        if key := next((key for key in REASONING if isinstance(message.get(key), str)), None):
            yield from [(f"the {key} of message {number}", message, key)] * bool(message[key])
        for call in message.get("tool_calls", ()):
            yield f"the tool call in message {number}", call["function"], "name"
            yield f"a call's arguments in message {number}", call["function"]["arguments"], _MARK
    for tool in tools:
        yield "the list of tools", tool["function"], "name"


def _marked(messages: list[Message], number: int, at_start: bool = False) -> list[Message]:
    message = copy.deepcopy(messages[number])
    if "tool_calls" in message and not at_start:
        message["tool_calls"][-1]["function"]["arguments"]["~"] = _MARK
    else:
        content = message["content"]
        message["content"] = _MARK + content if at_start else content.rstrip() + _MARK
    return [*messages[:number], message, *messages[number + 1 :]]


def _with_arguments_as_text(messages: list[Message]) -> list[Message]:
    messages = copy.deepcopy(messages)
    for call in (call for message in messages for call in message.get("tool_calls", ())):
        call["function"]["arguments"] = json.dumps(
            call["function"]["arguments"], ensure_ascii=False
        )
    return messages


def _holds(text: str, content: str) -> bool:
    """A template may change the spaces, or encode the content as JSON."""
    return content.strip() in text or all(
        word in text or json.dumps(word)[1:-1] in text for word in set(re.findall(r"\w+", content))
    )


def _common(one: str, other: str) -> str:
    return os.path.commonprefix([one, other])  # noqa: RUF071
