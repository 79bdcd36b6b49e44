"""`trace`, and the stalls in `stats`."""

import json
from collections import defaultdict
from itertools import pairwise

import pytest
import torch

import tierflow
from models import assert_same_bits, build, mlp, train, weights


def lanes_of(path):
    events = json.loads(path.read_text())
    names = {e["tid"]: e["args"]["name"] for e in events if e["name"] == "thread_name"}
    lanes = defaultdict(list)
    for event in events:
        if event["ph"] == "X":
            lanes[names[event["tid"]]].append(event)
    return lanes


def trained(model, **settings):
    tierflow.offload(model, **settings)
    train(model, tierflow.AdamW(model.parameters()), steps=3, clip=1.0)
    tierflow.synchronize(model)
    return model


def test_a_trace_shows_every_byte_and_changes_no_bit(on_disk, device, tmp_path):
    path = tmp_path / "trace.json"
    model = trained(build("llama"), dtype="bf16", trace=path, **on_disk)
    stats, found = tierflow.stats(model), weights(model)
    lanes = lanes_of(path)
    copies = set() if device == "cpu" else {"upload", "download"}
    assert set(lanes) == {"compute", "stall", "Adam", "disk read", "disk write", *copies}
    for spans in lanes.values():
        assert all(a["ts"] + a["dur"] <= b["ts"] + 0.002 for a, b in pairwise(spans))
    for route in ("disk_read", "disk_write"):
        shown = sum(span["args"]["bytes"] for span in lanes[route.replace("_", " ")])
        assert shown == sum(stats.moved_bytes[route].values())
    assert {"backward", "lm_head.weight"} <= {span["name"] for span in lanes["compute"]}

    awaited = {name for name, seconds in stats.awaited_seconds.items() if seconds > 0}
    assert awaited == {span["name"] for span in lanes["stall"]}
    assert stats.stall_seconds == pytest.approx(sum(stats.awaited_seconds.values()))
    assert "stalled" in str(stats)
    assert_same_bits(found, weights(trained(build("llama"), dtype="bf16", **on_disk)))


def test_a_name_stays_text(tmp_path):
    name = 'a"}],\\\n</é'
    model = torch.nn.Sequential()
    model.add_module(name, mlp())
    trained(model, device="cpu", trace=tmp_path / "trace.json")
    assert f"{name}.2.bias" in {e["name"] for e in lanes_of(tmp_path / "trace.json")["compute"]}


def test_a_trace_that_cannot_be_written_is_refused(tmp_path):
    model = mlp()
    with pytest.raises(tierflow.ConfigError, match=r"trace=.*missing.*cannot be written"):
        tierflow.offload(model, device="cpu", trace=tmp_path / "missing" / "trace.json")
    assert type(model[0].weight) is torch.nn.Parameter
