"""Config.from_deepspeed, on files as people write them."""

import copy
import json
import re

import pytest
import torch

import tierflow
from models import mlp
from tierflow import Config, ConfigError

pytest.importorskip("hjson")

FILE = """{
  "train_micro_batch_size_per_gpu": 2,
  "gradient_accumulation_steps": "auto",
  "gradient_clipping": 0.5,
  "bf16": {"enabled": true},
  "optimizer": {"type": "AdamW", "params": {"lr": "auto", "betas": [0.9, 0.95]}},
  "zero_optimization": {
    "stage": 3,
    "offload_optimizer": {"device": "nvme", "nvme_path": "/absent/swap", "buffer_count": 4},
    "reduce_bucket_size": 500000000,
    "stage3_prefetch_bucket_size": "auto",
    "zero_quantized_weights": false
  },
  "trainer_name": "mine"
}
"""


@pytest.fixture
def read(tmp_path):
    def read(contents, **settings):
        path = tmp_path / "ds.json"
        path.write_bytes(contents.encode() if isinstance(contents, str) else contents)
        return Config.from_deepspeed(path, **settings)

    return read


def test_a_file_gives_settings_and_lists_what_it_does_not_need(read):
    config = read(FILE, host_memory="1GiB")
    assert (config.stage, config.dtype, config.nvme) == (3, torch.bfloat16, ("/absent/swap",))
    assert config.host_memory == 1 << 30
    assert config.deepspeed.values["gradient_clipping"] == 0.5
    assert config.deepspeed.auto == ["gradient_accumulation_steps", "optimizer.params.lr"]
    assert config.deepspeed.lacking == []
    assert config.deepspeed.unneeded == [
        "zero_optimization.offload_optimizer.buffer_count",
        "zero_optimization.reduce_bucket_size",
        "zero_optimization.stage3_prefetch_bucket_size",
        "zero_optimization.zero_quantized_weights",
        "trainer_name",
    ]


SPELLINGS = {
    "byte-order mark": "\ufeff" + FILE,
    "CRLF": FILE.replace("\n", "\r\n"),
    "one line": json.dumps(json.loads(FILE)),
    "comments": "# ZeRO-3\n" + FILE.replace("3,", "3, // all\n /* of\n it */"),
    "trailing commas": FILE.replace("false", "false,").replace("0.95]", "0.95,],"),
    "exponents": FILE.replace("500000000", "5e8").replace(": 2,", ": 2e0,"),
    "fractional size": FILE.replace("500000000", "15099494.4"),
    "quoted values": FILE.replace(": 3,", ': "3",').replace("true", '"true"'),
    "bare keys": re.sub(r'"(\w+)":', r"\1:", FILE),
}


@pytest.mark.parametrize("text", SPELLINGS.values(), ids=SPELLINGS)
def test_every_spelling_of_a_file_reads_alike(read, text):
    ours, clean = read(text), read(FILE)
    assert ours == clean
    assert ours.deepspeed.values == clean.deepspeed.values
    assert ours.deepspeed.unneeded == clean.deepspeed.unneeded


FAULTS = {
    "no colon": (FILE.replace('"stage":', '"stage"'), "line 8"),
    "open quote": (FILE.replace('"AdamW"', '"AdamW'), "quote is missing .* optimizer.params"),
    "open comment": (FILE.replace('"bf16"', '/* "bf16"'), "line 5"),
    "extra brace": (FILE + "}", "line 16"),
    "no comma": (FILE.replace('0.5,\n  "bf16"', '0.5 "bf16"'), "gradient_clipping must be"),
    "duplicate": (FILE.replace("3,", '3, "stage": 2,'), "zero_optimization.stage is given twice"),
    "misspelt": (
        FILE.replace("offload_optimizer", "offload_optimiser"),
        r"zero_optimization.offload_optimiser; did you mean offload_optimizer\?",
    ),
    "misspelt section": (FILE.replace("zero_opt", "Zero-Opt"), "did you mean zero_optimization"),
    "stage": (FILE.replace(": 3,", ": 4,"), "stage must be a whole number from 0 to 3, not 4"),
    "device": (FILE.replace('"nvme",', '"ssd",'), "offload_optimizer.device must be one of"),
    "no path": (FILE.replace('"nvme_path": "/absent/swap",', ""), "nvme_path must name a folder"),
    "two types": (FILE.replace('"bf16"', '"fp16": {"enabled": true}, "bf16"'), "both enabled"),
    "own setting": (FILE.replace('"mine"', '1, "tierflow": {"host_memroy": 1}'), "host_memory"),
    "empty": ("", "line 1"),
    "list": ("[1, 2]", "line 1"),
    "UTF-16": (FILE.encode("utf-16"), "not UTF-8"),
    "large": (FILE + " " * (1 << 20), "over 256 KiB"),
    "deep": ('{"a": ' + "[" * 50_000, "nested too deeply"),
}


@pytest.mark.parametrize(("contents", "cause"), FAULTS.values(), ids=FAULTS)
def test_a_fault_names_the_file_and_the_line_or_key(read, contents, cause):
    with pytest.raises(ConfigError, match=f"ds.json.*{cause}"):
        read(contents)


def test_a_file_that_is_cut_short_anywhere_is_refused(read):
    text = SPELLINGS["comments"].replace('"mine"', "'''mine'''").rstrip()
    for length in range(len(text)):
        with pytest.raises(ConfigError, match=r"ds\.json"):
            read(text[:length])


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(ConfigError, match=r"cannot read .*absent\.json: No such file"):
        Config.from_deepspeed(tmp_path / "absent.json")


def test_a_near_miss_at_the_top_warns():
    with pytest.warns(UserWarning, match="gradient_cliping; did you mean gradient_clipping"):
        Config.from_deepspeed({"gradient_cliping": 0.1})


def test_old_spellings_and_the_tierflow_section():
    source = {
        "bfloat16": {"enabled": True},
        "zero_optimization": {"stage": 2, "cpu_offload": True, "max_live_parameters": 0},
        "data_types": {"grad_accum_dtype": "fp32"},
        "tierflow": {"host_memory": "1GiB", "threads": 1},
    }
    before = copy.deepcopy(source)
    wanted = Config(stage=2, dtype="bf16", grad_dtype="fp32", host_memory="1GiB", threads=2)
    assert Config.from_deepspeed(source, threads=2) == wanted
    assert source == before


def test_auto_takes_values_by_the_end_of_a_key():
    source = {"fp16": {"enabled": "auto"}, "bf16": {"enabled": "auto"}}
    assert Config.from_deepspeed(source).dtype is None
    assert Config.from_deepspeed(source, auto={"bf16.enabled": True}).dtype is torch.bfloat16
    with pytest.raises(ConfigError, match=r"one key .* fp16\.enabled, bf16\.enabled"):
        Config.from_deepspeed(source, auto={"enabled": True})


@pytest.mark.parametrize(
    ("source", "key"),
    [
        ({"zero_optimization": {"zenflow": {"topk_ratio": 0.1}}}, "zero_optimization.zenflow"),
        ({"amp": {"enabled": True}}, "amp"),
        ({"tensor_parallel": {"autotp_size": 2}}, "tensor_parallel"),
    ],
)
def test_what_we_lack_is_read_and_raises_when_a_model_is_offloaded(source, key):
    config, model = Config.from_deepspeed(source, device="cpu"), mlp()
    assert config.deepspeed.lacking == [key]
    with pytest.raises(ConfigError, match=f"lacks .*{key}"):
        tierflow.offload(model, config=config)
    assert type(model[0].weight) is torch.nn.Parameter


def test_the_nvme_path_is_made_when_a_model_is_offloaded(tmp_path):
    folder = tmp_path / "a" / "b"
    source = {"zero_optimization": {"offload_param": {"device": "nvme", "nvme_path": folder}}}
    config = Config.from_deepspeed(source, device="cpu", host_memory="544KiB")
    assert not folder.exists()
    model = tierflow.offload(mlp(), config=config)
    tierflow.AdamW(model.parameters())
    assert folder.is_dir()
    assert tierflow.stats(model).peak_bytes["disk"] > 0
