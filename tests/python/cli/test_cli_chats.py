"""Where a chat template puts the answers, and what it drops."""

from pathlib import Path

import pytest

from tierflow.cli.errors import CommandError
from tierflow.cli.shape import byte_tokenizer
from tierflow.cli.train.data.chats import Template
from tierflow.cli.train.data.files import Row
from tierflow.cli.train.data.shapes import recognise

TURNS = [("system", "Be brief."), ("user", "a"), ("assistant", " user "), ("user", "b")]
TALK = [{"role": role, "content": text} for role, text in [*TURNS, ("assistant", "a")]]
CALL = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": '{"n": 2}'}}]}
TOOL_USE = {
    "messages": [TALK[1], CALL, {"role": "tool", "content": "4"}, TALK[-1]],
    "tools": [
        {"name": "f", "description": "Doubles.", "parameters": {"type": "object", "properties": {}}}
    ],
}


def template(turn="{{ m.content | trim }}", close="</t>", after="", prompt="<t>assistant:"):
    return (
        f"{{% for m in messages %}}<t>{{{{ m.role }}}}:{turn}{close}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}{prompt}{{% else %}}{after}{{% endif %}}"
    )


def answers(text, row, special=("<t>", "</t>", "<last>")):
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"extra_special_tokens": list(special)})
    tokenizer.chat_template = text
    (chat,) = recognise(Row("d, line 1", row), None, 100)
    text, spans = Template(tokenizer).render(chat, with_spans=True)
    return [text[start:end] for start, end in spans]


@pytest.mark.parametrize(
    ("text", "last"),
    [
        (template(), "a</t>"),
        (template(after="{{ eos_token }}"), "a</t><|end|>"),
        (template(close="{{ '<last>' if loop.last and m.role != 'user' else '</t>' }}"), "a<last>"),
        (template(prompt="<t>assistant:<think>"), "a</t>"),
        (
            template("{{ '<x>' if loop.last and m.role == 'assistant' }}{{ m.content | trim }}"),
            "<x>a</t>",
        ),
        (
            template(
                "{{ messages[0].content if loop.revindex <= 2 and m.role == 'user' }}"
                "{{ m.content | trim if m.role != 'system' }}"
            ),
            "a</t>",
        ),
    ],
    ids=["plain", "ends text", "closes last", "opens thought", "last differs", "moves system"],
)
def test_an_answer_runs_from_its_header_through_its_closing_token(text, last):
    assert answers(text, {"messages": TALK}) == ["user</t>", last]


@pytest.mark.parametrize(
    ("text", "row", "message"),
    [
        (template(), {"messages": TOOL_USE["messages"]}, "drops the tool call in message 2"),
        (template(), {"messages": TALK, "tools": TOOL_USE["tools"]}, "drops the list of tools"),
        (template("{{ m.content if m.role != 'system' }}"), {"messages": TALK}, r"1 \(system\)"),
        (
            template("{{ m.content.split('</think>')[-1] }}"),
            {"messages": [TALK[1], {"role": "assistant", "content": "<think>hm</think>so"}]},
            "drops part of message 2",
        ),
        (template(), {"messages": [TALK[1], TALK[2] | {"thinking": "hm"}]}, "drops the thinking"),
        (template("{{ raise_exception('no such role') }}"), {"messages": TALK}, "no such role"),
    ],
    ids=["call", "tools", "system", "thought", "thinking", "refusal"],
)
def test_a_template_that_cannot_hold_a_row_is_named(text, row, message):
    with pytest.raises(CommandError, match=f"d, line 1: .*{message}.*--chat-template"):
        answers(text, row)


CALLED = '<tool_call>\n{"name": "f", "arguments": {"n": 2}}\n</tool_call><|im_end|>\n'


@pytest.mark.parametrize(
    ("name", "row", "special", "expected"),
    [
        ("llama3", {"messages": TALK}, ["<|eot_id|>"], ["user<|eot_id|>", "a<|eot_id|>"]),
        (
            "gemma3",
            {"messages": TALK},
            ["<end_of_turn>"],
            ["user<end_of_turn>\n", "a<end_of_turn>\n"],
        ),
        ("qwen2_5", TOOL_USE, ["<|im_end|>"], [CALLED, "a<|im_end|>\n"]),
        ("qwen3", TOOL_USE, ["<|im_end|>"], [CALLED, "<think>\n\n</think>\n\na<|im_end|>\n"]),
    ],
)
def test_published_templates(name, row, special, expected):
    folder = Path(pytest.importorskip("trl").__file__).parent / "chat_templates"
    text = (folder / f"{name}.jinja").read_text()
    assert answers("{% set bos_token = '' %}" + text, row, special) == expected
