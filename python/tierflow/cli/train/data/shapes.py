"""Recognises what a row holds by its columns."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from tierflow.cli.errors import CommandError
from tierflow.cli.train.data.files import DEEPEST_NESTING, Row, Text, parse_json, too_deep

MOST_MESSAGES = 1000
REASONING = ("reasoning_content", "reasoning", "thinking")

Message = dict[str, Any]

_CHAT_COLUMNS = ("messages", "conversations", "conversation")
_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool", "function": "tool"}
_ROLES |= dict.fromkeys(("chatgpt", "bot", "model"), "assistant")
_SHAPES = "text; messages; conversations; prompt and completion; instruction and output"


@dataclass(frozen=True)
class Completion:
    where: str
    prompt: str
    answer: str


@dataclass(frozen=True)
class Chat:
    where: str
    messages: list[Message]
    answers: list[int]  # The messages to learn, by number.
    tools: Any = None
    is_instruction: bool = False  # Then it can do without a chat template.


Example = Text | Completion | Chat


def recognise(row: Row, field: str | None, passage_chars: int) -> Iterator[Example]:
    # Tables fill the columns that a row does not use with null, or with nothing.
    present = {name.strip().lower(): value for name, value in row.columns.items()}
    columns = {name: value for name, value in present.items() if value not in (None, "")}
    where, chat = row.where, next((name for name in _CHAT_COLUMNS if name in columns), None)
    answer = next((name for name in ("output", "response") if name in present), None)
    if field is not None:
        if field not in row.columns:
            raise CommandError(
                f'{where}: no column "{field}" among {_excerpt(list(row.columns), 200)}; '
                "check --text-field"
            )
        value = row.columns[field]
        if isinstance(value, list) or field in _CHAT_COLUMNS:
            yield _chat(where, _list(where, field, value), columns)
        else:
            yield from _texts(where, _string(where, field, value), passage_chars)
    elif chat and "text" not in columns:
        yield _chat(where, _list(where, chat, columns[chat]), columns)
    elif not chat and "prompt" in columns and "completion" in present:
        yield _completion(where, columns)
    elif not chat and answer and "instruction" in present and {"instruction", "input"} & {*columns}:
        yield _instruction(where, columns, answer)
    elif "text" in present:
        yield from _texts(where, _string(where, "text", present["text"]), passage_chars)
    elif empty := {*_CHAT_COLUMNS, "prompt", "instruction"} & (present.keys() - columns):
        raise CommandError(f'{where}: "{min(empty)}" is empty; fill it, or remove the row')
    else:
        raise CommandError(
            f"{where}: its filled columns are {_excerpt(list(columns), 200)}, and the known "
            f"shapes are: {_SHAPES}. Rename them, or name one to train on with --text-field"
        )


def _texts(where: str, text: str, chars: int) -> Iterator[Text]:
    for start in range(0, len(text), chars):
        end = start + chars
        yield Text(where, text[start:end], starts=start == 0, ends=end >= len(text))


def _completion(where: str, columns: dict[str, Any]) -> Example:
    prompt, answer = columns["prompt"], columns.get("completion", "")
    if not _are_messages(prompt) and not _are_messages(answer):
        system = _string(where, "system", columns.get("system", ""))
        prompt = f"{system}\n\n" * bool(system) + _string(where, "prompt", prompt)
        return Completion(where, prompt, _string(where, "completion", answer))
    before, after = (
        _list(where, name, value) if _are_messages(value) else [{"role": role, "content": value}]
        for name, role, value in (("prompt", "user", prompt), ("completion", "assistant", answer))
    )
    chat = _chat(where, before + after, columns)
    return replace(chat, answers=[n for n in chat.answers if n >= len(chat.messages) - len(after)])


def _are_messages(value: Any) -> bool:
    """A CSV cell holds them as JSON text."""
    if isinstance(value, str):
        return "".join(value[:24].split()).startswith(('[{"role":', '[{"content":'))
    return isinstance(value, list)


def _instruction(where: str, columns: dict[str, Any], answer: str) -> Chat:
    def text(name: str) -> str:
        return _string(where, name, columns.get(name, ""))

    request = "\n\n".join(filter(None, map(text, ("instruction", "input", "context"))))
    messages = []
    for pair in [*_list(where, "history", columns.get("history", [])), [request, text(answer)]]:
        if not isinstance(pair, list) or len(pair) != 2:
            raise CommandError(f'{where}: "history" must hold pairs, not {_excerpt(pair)}')
        messages.append({"role": "user", "content": pair[0]})
        messages.append({"role": "assistant", "content": pair[1]})
    return replace(_chat(where, messages, columns), is_instruction=True)


def _chat(where: str, items: list[Any], columns: dict[str, Any]) -> Chat:
    if not 1 <= len(items) <= MOST_MESSAGES:
        raise CommandError(f"{where}: {len(items):,} messages; it takes 1 to {MOST_MESSAGES:,}")
    messages = [_message(f"{where}, message {n}", item) for n, item in enumerate(items, 1)]
    system = columns.get("system", columns.get("system_prompt"))
    if system is not None and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": _string(where, "system", system)})
    tools = _list(where, "tools", columns.get("tools", columns.get("functions", [])))
    tools = [_tool(where, tool) for tool in tools]
    _check_nesting(where, [messages, tools])
    answers = [
        number
        for number, one in enumerate(messages)
        if one.pop("weight", 1) != 0
        and one["role"] == "assistant"
        and (one["content"].strip() or "tool_calls" in one)
    ]
    return Chat(where, messages, answers, tools or None)


def _message(where: str, item: Any) -> Message:
    """Templates render what they do not understand as nothing, or as a Python repr."""
    item = _object(where, item)
    message = {key: value for key, value in item.items() if value is not None}
    role = message.pop("role", message.pop("from", None))
    content = message.pop("content", message.pop("value", None))
    calls = message.pop("tool_calls", None) or message.pop("function_call", None)
    if role == "function_call":
        role, content, calls = "assistant", None, content
    if not isinstance(role, str) or (content is None and not calls):
        raise CommandError(
            f'{where}: it needs "role" and "content", or "from" and "value", not {_excerpt(item)}'
        )
    if isinstance(content, list):
        content = "".join(_part(where, part) for part in content)
    role = role.strip().lower()
    message["role"] = _ROLES.get(role, role)
    message["content"] = "" if content is None else _string(where, "content", content)
    if calls:
        calls = parse_json(calls, where) if isinstance(calls, str) else calls
        calls = calls if isinstance(calls, list) else [calls]
        message["tool_calls"] = [_call(where, call) for call in calls]
    return message


def _part(where: str, part: Any) -> str:
    match part:
        case {"type": "text" | "input_text" | "output_text", "text": str(text)}:
            return text
    raise CommandError(f"{where}: only parts of text can be trained on, not {_excerpt(part)}")


def _tool(where: str, tool: Any) -> dict[str, Any]:
    tool = _object(where, tool)
    match tool:
        case {"function": {"name": str()}}:
            return {"type": "function", **tool}
        case {"name": str()}:
            return {"type": "function", "function": tool}
    raise CommandError(f'{where}: a tool or its call needs a "name", not {_excerpt(tool)}')


def _call(where: str, call: Any) -> dict[str, Any]:
    """Most templates encode the arguments, so JSON text would be encoded twice."""
    whole = _tool(where, call)
    arguments = _object(f"{where}, arguments", whole["function"].get("arguments") or {})
    return whole | {"function": whole["function"] | {"arguments": arguments}}


def _object(where: str, value: Any) -> dict[str, Any]:
    if isinstance(value, str) and value.lstrip().startswith("{"):
        value = parse_json(value, where)
    if not isinstance(value, dict):
        raise CommandError(f"{where}: expected an object, not {_excerpt(value)}")
    return value


def _list(where: str, name: str, value: Any) -> list[Any]:
    if isinstance(value, str):
        value = parse_json(value, f'{where}, "{name}"')
    if not isinstance(value, list):
        raise CommandError(f'{where}: "{name}" must be a list, not {_excerpt(value)}')
    return value


def _string(where: str, name: str, value: Any) -> str:
    # Whole numbers have one spelling. How a fraction was written is lost.
    if type(value) not in (str, int):
        raise CommandError(f'{where}: "{name}" must be a string, not {_excerpt(value)}')
    return str(value)


def _check_nesting(where: str, value: Any) -> None:
    level = [value]
    for _ in range(DEEPEST_NESTING):
        inner = (one.values() if isinstance(one, dict) else one for one in level)
        level = [one for many in inner for one in many if isinstance(one, dict | list)]
        if not level:
            return
    raise too_deep(where)


def _excerpt(value: Any, chars: int = 60) -> str:
    try:
        text = json.dumps(value, default=str)
    except RecursionError:
        return "a deeply nested value"
    return text if len(text) <= chars else text[:chars] + "..."
