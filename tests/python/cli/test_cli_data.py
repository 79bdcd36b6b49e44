import gzip
import json
from itertools import islice

import numpy as np
import pytest
from tokenizers.processors import TemplateProcessing

from tierflow.cli.errors import CommandError
from tierflow.cli.shape import byte_tokenizer
from tierflow.cli.train import documents, tokens
from tierflow.cli.train.batches import Batches

TWO_LINES = '{"text": "héllo\\nyou"}\n{"text": "a\u2028b 🙂"}\n'
TEMPLATE = (
    "{% for m in messages %}"
    "{% if m.role == 'system' %}{{ raise_exception('no system role') }}{% endif %}"
    "[{{ m.role }}]{{ m.content }}{{ eos_token }}{% endfor %}"
)


@pytest.fixture
def tokenizer():
    return byte_tokenizer()


@pytest.fixture
def tokenize(tmp_path, tokenizer):
    def run(content, name="data.jsonl", field=None, needed=1):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return tokens.tokenize(documents.read(path, field), tokenizer, needed, tmp_path)

    return run


@pytest.fixture
def seen(tokenize, tokenizer):
    """The text that the model would be trained on."""
    return lambda *args, **kwargs: tokenizer.decode(tokenize(*args, **kwargs).ids.tolist())


def chat(*messages):
    return json.dumps({"messages": [{"role": r, "content": c} for r, c in messages]}) + "\n"


@pytest.mark.parametrize(
    "content",
    [
        TWO_LINES,
        "\ufeff" + TWO_LINES,
        TWO_LINES.replace("}\n", "}\r\n"),
        TWO_LINES.replace("}\n", "}\r"),
        "\n" + TWO_LINES.replace("}\n", "}  \n \n"),
        TWO_LINES.rstrip(),
        TWO_LINES + '{"text": ""}\n',
    ],
    ids=["clean", "bom", "crlf", "cr", "blank lines", "no last newline", "empty text"],
)
def test_json_lines_read_alike_however_they_were_saved(seen, content):
    assert seen(content) == "héllo\nyou<|end|>a\u2028b 🙂<|end|>"


def test_plain_text_loses_its_bom_and_carriage_returns(seen):
    assert seen("\ufeffone\r\n\r\ntwö\r\n", "data.txt") == "one\n\ntwö\n<|end|>"


def test_text_field_picks_the_field_and_implies_json_lines(seen):
    assert seen('{"text": "no", "body": "yes"}', "export", field="body") == "yes<|end|>"


@pytest.mark.parametrize("name", ["data.txt", "data.jsonl"])
def test_a_document_of_many_passages_ends_once(seen, monkeypatch, name):
    monkeypatch.setattr(documents, "PASSAGE_CHARS", 16)
    text = "a line of text\n" * 5 + "x" * 70
    content = text if name == "data.txt" else json.dumps({"text": text})
    assert seen(content, name) == text + "<|end|>"


def test_documents_start_as_the_tokenizer_starts_them(seen, tokenizer):
    tokenizer.add_special_tokens({"bos_token": "<s>"})
    content = '{"text": "one"}\n{"text": "<s>two<|end|>"}\n'
    assert seen(content) == "one<|end|><s>two<|end|>"
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", tokenizer.bos_token_id)]
    )
    assert seen(content) == "<s>one<|end|><s>two<|end|>"


def test_chat_goes_through_the_template(seen, tokenizer):
    tokenizer.chat_template = TEMPLATE
    content = chat(("user", "hi"), ("assistant", "yo")) + '{"messages": null, "text": "end"}'
    assert seen(content) == "[user]hi<|end|>[assistant]yo<|end|>end<|end|>"


def test_a_conversation_that_the_template_refuses_is_named(tokenize, tokenizer):
    tokenizer.chat_template = TEMPLATE
    with pytest.raises(CommandError, match=r"line 2: .*no system role"):
        tokenize(chat(("user", "hi")) + chat(("system", "be brief")))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("d.txt", "", "is empty"),
        ("d.txt", "\ufeff \r\n\n", "is empty"),
        ("d.jsonl", '\n{"text": ""}\n', "is empty"),
        ("d.txt", "one\ntwo\ncafé".encode("cp1252"), r"line 3: not UTF-8 text \(byte 0xe9\)"),
        ("d.txt", "text".encode("utf-16"), "line 1: not UTF-8 .*UTF-16"),
        ("d.jsonl", TWO_LINES.encode("utf-16-le"), "line 1: not UTF-8 .*UTF-16"),
        ("d.jsonl.gz", gzip.compress(TWO_LINES.encode()), "compressed or binary"),
        ("d.csv", "text\nhello\n", "is a table"),
        ("d.jsonl", TWO_LINES + '\n{"text": "cut', "line 4, column 10: not valid JSON"),
        ("d.json", '[{"text": "a"}]', "line 1: not a JSON object.*converts a JSON array"),
        ("d.jsonl", TWO_LINES + '{"id": 1, "body": "a"}', r'line 3: .*"body"\].*--text-field'),
        ("d.jsonl", '{"text": null}', 'line 1: "text" must be a string.*not null'),
        ("d.jsonl", '{"text": "\\ud83d"}', r"line 1: \\ud83d is half of a character"),
        ("d.jsonl", '{"messages": [{"from": "human", "value": "hi"}]}', 'line 1: .*"role"'),
        ("d.jsonl", chat(("user", "hi")), "line 1 .*no chat template"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "bytes",
)
def test_bad_data_is_refused_with_its_cause(tokenize, name, content, message):
    with pytest.raises(CommandError, match=message):
        tokenize(content, name)


def test_the_line_of_a_bad_byte_is_counted_across_passages(tokenize, monkeypatch):
    monkeypatch.setattr(documents, "PASSAGE_CHARS", 16)
    with pytest.raises(CommandError, match="line 31: "):
        tokenize(b"line\n" * 30 + b"\xff", "data.txt")


def test_an_endless_json_line_is_not_held_in_memory(tokenize, monkeypatch):
    monkeypatch.setattr(documents, "LONGEST_LINE_CHARS", 100)
    with pytest.raises(CommandError, match="line 1: 100 characters or more"):
        tokenize(json.dumps([{"text": "a"}] * 20))


def test_a_large_file_is_read_only_as_far_as_the_run_needs(tokenize, monkeypatch):
    monkeypatch.setattr(tokens, "MINIMUM_TOKENS", 100)
    content = (json.dumps({"text": "x" * 999}) + "\n") * 600 + "never reached"
    short, long = tokenize(content, needed=10), tokenize(content, needed=4500)
    assert (len(short.ids), short.whole_file) == (1000, False)
    assert (len(long.ids), long.whole_file) == (5000, False)
    assert tokenize(TWO_LINES).whole_file


def test_each_pass_covers_every_token_in_a_new_order():
    batches = Batches(np.arange(38, dtype=np.int32), seq_len=4, batch_size=5, seed=0)
    rows = [row for batch in islice(batches, 4) for row in batch.tolist()]
    expected = [list(range(start, start + 4)) for start in [*range(0, 36, 4), 34]]
    assert sorted(rows[:10]) == sorted(rows[10:]) == expected
    assert rows[:10] != rows[10:]
    assert next(iter(batches)).tolist() == rows[:5]
