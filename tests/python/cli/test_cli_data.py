"""From files to tokens and batches."""

import argparse
import csv
import gzip
import io
import json
import os
import tracemalloc
from collections import Counter
from itertools import islice
from pathlib import Path

import pytest
from tokenizers.processors import TemplateProcessing

from tierflow.cli.errors import CommandError
from tierflow.cli.shape import byte_tokenizer
from tierflow.cli.train.data import files, reading, sample
from tierflow.cli.train.data.batches import IGNORED, Batches, Sequences
from tierflow.cli.train.data.chats import CHATML
from tierflow.cli.train.data.tokens import Encoder

TWO_LINES = '{"text": "héllo\\nyou"}\n{"text": "a\u2028b 🙂"}\n'
HI_YO = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "yo"}]
ASKED = "<|im_start|>user\nhi<|end|>\n<|im_start|>assistant\n"
CALLED = ASKED + '[[<tool_call>{"name": "f", "arguments": {"n": 2}}</tool_call><|end|>\n]]'


@pytest.fixture
def tokenizer():
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = CHATML
    return tokenizer


@pytest.fixture
def read(tmp_path, tokenizer, monkeypatch):
    """Writes a file, or takes paths, and reads them as `tierflow train` would."""
    monkeypatch.chdir(tmp_path)

    def run(content, name="d.jsonl", seq_len=512, needed=1, answers_only=True, **flags):
        if content is not None:
            Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
        unset = dict.fromkeys(("nvme", "eval_data", "eval_share", "format", "text_field"))
        args = argparse.Namespace(**unset | {"data": [Path(name)], "seed": 0} | flags)
        return reading.read(args, Encoder(tokenizer, 300, seq_len, answers_only), needed)

    return run


@pytest.fixture
def seen(read, tokenizer):
    """The pieces that the model would be trained on, in the file's order."""
    return lambda *args, **kwargs: pieces(read(*args, **kwargs).training, tokenizer)


def pieces(one, tokenizer):
    index = sorted(row for stage in one.stages for row in stage.tolist())
    return [reading.marked(one.piece(*row), tokenizer) for row in index]


def lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def table(rows, delimiter=","):
    text = io.StringIO()
    writer = csv.DictWriter(text, rows[0], delimiter=delimiter, lineterminator="\n")
    writer.writeheader()
    for row in rows:
        writer.writerow({k: v if isinstance(v, str) else json.dumps(v) for k, v in row.items()})
    return text.getvalue()


def call(arguments, **message):
    calls = [{"id": "c1", "type": "function", "function": {"name": "f", "arguments": arguments}}]
    return {"messages": [HI_YO[0], {"role": "assistant", "tool_calls": calls, **message}]}


def sharegpt(*turns, **more):
    return {"conversations": [{"from": who, "value": text} for who, text in turns], **more}


ROWS = {
    "text": (
        [{"text": text} for text in ("007", "NA", "2024-01-02", 'a, "b";\n\nc\u2028é', "1.10")],
        [
            f"[[{text}<|end|>]]"
            for text in ("007", "NA", "2024-01-02", 'a, "b";\n\nc\u2028é', "1.10")
        ],
    ),
    "completion": ([{"prompt": "1+6=", "completion": "007"}], ["1+6=[[007<|end|>]]"]),
    "alpaca": ([{"instruction": "hi", "input": "", "output": "yo"}], [f"{ASKED}[[yo<|end|>\n]]"]),
    "chat": ([{"messages": HI_YO}, call({"n": 2})], [f"{ASKED}[[yo<|end|>\n]]", CALLED]),
}


@pytest.mark.parametrize("shape", ROWS)
def test_the_same_rows_give_the_same_tokens_however_they_were_saved(seen, shape):
    rows, expected = ROWS[shape]
    blank_rows = table(rows).replace("\n", "\n\n", 1) + "\n"
    for name, clean, with_blank_lines in [
        ("d.jsonl", lines(*rows), "\n" + lines(*rows).replace("}\n", "}  \n \n")),
        ("d.json", json.dumps(rows), f"\n {json.dumps(rows, indent=2)}\n\n"),
        ("d.csv", table(rows), "\n" + blank_rows),
        ("d.CSV", table(rows, ";"), table(rows, ";") + "\n"),
        ("d.tsv", table(rows, "\t"), table(rows, "\t") + "\n"),
    ]:
        for content in (clean, clean.rstrip(), "\ufeff" + with_blank_lines.replace("\n", "\r\n")):
            assert seen(content, name) == expected
            assert seen(gzip.compress(content.encode()), f"{name}.gz") == expected


@pytest.mark.parametrize("shape", ROWS)
def test_tables_folders_and_hub_names_give_those_tokens_too(seen, shape, monkeypatch, tmp_path):
    datasets = pytest.importorskip("datasets")
    rows, expected = ROWS[shape]
    datasets.Dataset.from_list(rows).to_parquet("d.parquet")
    datasets.Dataset.from_list(rows).save_to_disk("saved")
    assert seen(None, "d.parquet") == seen(None, "saved") == expected

    Path("repository").mkdir()
    Path("repository/train.csv").write_text(table(rows))
    Path("repository/test.csv").write_text(table(rows * 2))
    builder = datasets.load_dataset_builder("repository", cache_dir=str(tmp_path / "cache"))
    monkeypatch.setattr(datasets, "load_dataset_builder", lambda *_: builder)
    assert seen(None, "owner/name") == expected
    assert seen(None, "owner/name:test") == expected * 2
    with pytest.raises(CommandError, match="no split 'dev', only train, test"):
        seen(None, "owner/name:default:dev")
    with pytest.raises(CommandError, match=r"holds training files and also test\.csv"):
        seen(None, "repository")


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (sharegpt(("human", "hi"), ("gpt", "yo")), None),
        ({"prompt": HI_YO[:1], "completion": HI_YO[1:]}, None),
        ({"Instruction ": "hi", "output": "yo", "text": "hi yo"}, None),
        (
            {
                "messages": [
                    m | {"content": [{"type": "text", "text": m["content"]}]} for m in HI_YO
                ]
            },
            None,
        ),
        (call('{"n": 2}', content=None), CALLED),
        (call('{"n": 2}', content=""), CALLED),
        (
            sharegpt(("human", "hi"), ("function_call", '{"name": "f", "arguments": {"n": 2}}')),
            CALLED,
        ),
        (
            {"prompt": [*HI_YO, HI_YO[0]], "completion": "no"},
            f"{ASKED}yo<|end|>\n{ASKED}[[no<|end|>\n]]",
        ),
        (
            {"messages": [HI_YO[0], HI_YO[1] | {"weight": 0}, *HI_YO]},
            f"{ASKED}yo<|end|>\n{ASKED}[[yo<|end|>\n]]",
        ),
        (
            {"instruction": "hi", "output": 7, "system": "s", "history": [["hi", "yo"]]},
            f"<|im_start|>system\ns<|end|>\n{ASKED}[[yo<|end|>\n]]{ASKED}[[7<|end|>\n]]",
        ),
        ({"messages": None, "text": "end"}, "[[end<|end|>]]"),
    ],
)
def test_shapes_are_recognised_by_their_columns(seen, row, expected):
    assert seen(lines(row)) == [expected or f"{ASKED}[[yo<|end|>\n]]"]


def test_a_space_after_a_comma_is_text_unless_the_header_has_one_too(seen):
    assert seen("prompt,completion\na, b\n", "d.csv") == ["a[[ b<|end|>]]"]
    assert seen('prompt, completion\na, "b, c"\n', "d.csv") == ["a[[b, c<|end|>]]"]


def test_instructions_do_without_a_chat_template(seen, tokenizer):
    tokenizer.chat_template = None
    row = {"instruction": "add", "input": "1 2", "output": "3"}
    assert seen(lines(row)) == ["### Instruction:\nadd\n\n1 2\n\n### Response:\n[[3<|end|>]]"]
    with pytest.raises(CommandError, match=r"line 1 .*no chat template; pass --chat-template"):
        seen(lines({"messages": HI_YO}))


def test_all_files_are_read_and_pipes_need_a_format(seen):
    Path("more/deeper").mkdir(parents=True)
    for name, text in {"a.txt": "\ufeffone\r\n", "deeper/b.md": "two", "README.md": "no"}.items():
        Path("more", name).write_text(text)
    expected = ["[[zero<|end|>]]", "[[one\n<|end|>]]", "[[two<|end|>]]"]
    assert seen("zero", "d.txt", data=[Path("d.txt"), Path("more")]) == expected

    def from_pipe(**flags):
        read_end, write_end = os.pipe()
        with open(read_end), open(write_end, "w") as pipe:
            pipe.write('{"body": "yes"}')
            pipe.close()
            return seen(None, f"/dev/fd/{read_end}", **flags)

    assert from_pipe(text_field="body") == ["[[yes<|end|>]]"]
    assert from_pipe(format="text") == ['[[{"body": "yes"}<|end|>]]']
    with pytest.raises(CommandError, match="does not tell its format; pass --format"):
        from_pipe()


@pytest.mark.parametrize("name", ["d.txt", "d.jsonl"])
def test_a_long_document_loses_nothing_and_ends_once(seen, monkeypatch, name):
    monkeypatch.setattr(reading, "LEAST_PASSAGE_CHARS", 1)
    text = "a line of text.\n" * 50 + "x" * 699
    found = seen(text if name == "d.txt" else lines({"text": text}), name, seq_len=8)
    assert "".join(piece[2:-2] for piece in found) == text + "<|end|>"


def test_documents_start_as_the_tokenizer_starts_them(seen, tokenizer):
    tokenizer.add_special_tokens({"bos_token": "<s>"})
    content = '{"text": "one"}\n{"text": "<s>two<|end|>"}\n'
    assert seen(content) == ["[[one<|end|>]]", "[[<s>two<|end|>]]"]
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", tokenizer.bos_token_id)]
    )
    assert seen(content) == ["[[<s>one<|end|>]]", "[[<s>two<|end|>]]"]


def test_cut_and_unanswered_examples_are_counted(read, seen):
    pairs = [("ab", "c"), ("ab", "cdefgh"), ("abcdefgh", "i"), ("ab", "")]
    content = lines(*({"prompt": one, "completion": other} for one, other in pairs))
    assert seen(content, seq_len=4) == ["ab[[c<|end|>]]", "ab[[cd]]"]
    assert "2 cut at --seq-len 4; 2 left out" in read(content, seq_len=4).description
    assert seen(content, seq_len=9, answers_only=False)[:2] == [
        "[[abc<|end|>]]",
        "[[abcdefgh<|end|>]]",
    ]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("d.txt", "", "is empty"),
        ("d.txt", "\ufeff \r\n\n", "is empty"),
        ("d.jsonl", '\n{"text": ""}\n', "is empty"),
        ("d.csv", "", "is empty"),
        ("d", "words", "does not tell its format"),
        ("d.txt", "one\ntwo\ncafé".encode("cp1252"), r"line 3: not UTF-8 text \(byte 0xe9\)"),
        ("d.txt", b"line\n" * 9000 + b"\xff", "line 9001: not UTF-8"),
        ("d.jsonl", TWO_LINES.encode("utf-16-le"), "line 1: not UTF-8 .*UTF-16"),
        ("d.jsonl", gzip.compress(TWO_LINES.encode()), "compressed or binary"),
        ("d.jsonl.gz", gzip.compress(TWO_LINES.encode())[:-9], "cannot read d.jsonl.gz"),
        ("d.csv", "text\nhello, you\n", "line 2: 2 cells, but line 1 names 1"),
        ("d.csv", 'text\n"a\nb"\n"open\n', "line 4: not valid CSV"),
        ("d.csv", "text,text\na,b\n", "two columns are named 'text'"),
        ("d.jsonl", TWO_LINES + '\n{"text": "cut', "line 4, column 10: not valid JSON"),
        ("d.json", '\n[{"text": "a"},\n}', "line 3, column 1: not valid JSON"),
        ("d.json", '[{"text": "a"}, "b"]', "row 2: not a JSON object"),
        ("d.json", "[" * 100_000, "nested more than 64"),
        ("d.jsonl", lines(call('{"a":' * 70 + "1" + "}" * 70)), "line 1: nested more than 64"),
        ("d.jsonl", TWO_LINES + '{"id": 1, "body": "a"}', r'line 3: .*"body"\].*--text-field'),
        ("d.csv", "instruction,output\n,yo\n", 'line 2: "instruction" is empty'),
        ("d.jsonl", '{"text": null}', 'line 1: "text" must be a string, not null'),
        ("d.jsonl", '{"text": "\\ud83d"}', r"line 1: \\ud83d is half of a character"),
        ("d.jsonl", lines({"messages": [{"text": "hi"}]}), 'line 1, message 1: .*"role"'),
        ("d.jsonl", lines({"messages": HI_YO * 501}), "1,002 messages"),
        ("d.jsonl", lines(call("{n: 2}")), "message 2, arguments, column 2: not valid JSON"),
        ("d.jsonl", lines(sharegpt(("human", [{"type": "image"}]))), "only parts of text"),
        ("d.jsonl", lines(sharegpt(("human", "a"), ("bard", "b"))), "message 2: the role 'bard'"),
        ("d.jsonl", lines(sharegpt(("human", "a"))), "no example of --data has"),
    ],
    ids=lambda value: ascii(value[:24]) if isinstance(value, str) else "bytes",
)
def test_bad_data_is_refused_with_its_cause(read, name, content, message):
    with pytest.raises(CommandError, match=message):
        read(content, name)


def test_the_example_that_is_shown_is_safe_for_any_terminal(read, tokenizer, monkeypatch):
    data = read("é\x1b[2J", "d.txt")
    monkeypatch.setattr("sys.stdout", io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert reading.show(data.training, tokenizer) == r"[[\xe9\x1b[2J<|end|>]]"


def test_sizes_past_the_limits_are_refused(read, monkeypatch):
    monkeypatch.setattr(files, "LONGEST_LINE_CHARS", 100)
    monkeypatch.setattr(files, "LONGEST_ARRAY_CHARS", 100)
    with pytest.raises(CommandError, match="line 1: 100 characters or more"):
        read(lines({"text": "a" * 200}))
    with pytest.raises(CommandError, match="array of more than 100 characters"):
        read(json.dumps([{"text": "a"}] * 20))


def sorted_by_topic(rows_each):
    return lines(*({"text": f"{topic}{n:06}"} for topic in "abcd" for n in range(rows_each)))


def test_a_short_run_samples_all_of_a_sorted_file_and_a_longer_one_starts_alike(read, monkeypatch):
    monkeypatch.setattr(sample, "MINIMUM_TOKENS", 2000)
    monkeypatch.setattr(sample, "_CHARS_PER_CALL", 2000)

    def first_rows(sequences):
        data = read(sorted_by_topic(2000), seq_len=32, needed=sequences * 32).training
        assert sequences * 32 <= data.counts["tokens"] < 3 * sequences * 32
        batch = next(Batches(Sequences(data, 32, 0, True), sequences, sequences).starting_at(0))
        return [tuple(row) for row in batch.ids.reshape(-1, 8).tolist() if any(row)]

    short, long = first_rows(100), first_rows(500)
    assert long[: len(short)] == short
    assert len(set(long)) == len(long)
    assert sorted(Counter(row[0] for row in short).values()) == pytest.approx([100] * 4, abs=25)


def test_memory_does_not_grow_with_the_file(read, monkeypatch):
    monkeypatch.setattr(sample, "MINIMUM_TOKENS", 1000)
    monkeypatch.setattr(sample, "_CHARS_PER_CALL", 1000)
    peaks = []
    for rows_each in (500, 4000):
        Path("d.jsonl").write_text(sorted_by_topic(rows_each))
        tracemalloc.start()
        read(None)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.3 * peaks[0]


def test_a_held_out_share_is_not_trained_on(read, tokenizer):
    data = read(sorted_by_topic(25), eval_share=0.1)
    training, held_out = (pieces(one, tokenizer) for one in (data.training, data.held_out))
    assert (len(held_out), len({*training, *held_out})) == (10, 100)
    assert {piece[2] for piece in held_out} == set("abcd")
    with pytest.raises(CommandError, match="leaves one side empty"):
        read("one document", "d.txt", eval_share=0.1)


def test_each_pass_has_every_target_once_on_any_number_of_ranks(read):
    data = read(lines(*({"prompt": "p", "completion": "x" * n} for n in range(1, 14))), seq_len=16)
    sequences = Sequences(data.training, 16, seed=0, packs=True)
    assert len(sequences) == 8
    first, second = (list(islice(sequences.order(), n, n + 8)) for n in (0, 8))
    assert first != second
    assert sorted(first) == sorted(second)
    for ranks in (1, 3):
        dealt = [Batches(sequences, len(sequences), 2, rank, ranks) for rank in range(ranks)]
        batches = [batch for one in dealt for batch in islice(one.starting_at(0), len(one) + 1)]
        assert sum(batch.targets for batch in batches) == sum(range(2, 15))
        for batch in filter(lambda one: one.targets, batches):
            assert (batch.labels[batch.positions == 0] == IGNORED).all()
