"""On the CPU, a large weight is unpacked onto huge pages, with the library's own bits."""

import re
from pathlib import Path

import pytest
import torch

import tierflow
from models import assert_same_bits
from tierflow import _core

bnb = pytest.importorskip("bitsandbytes")
SHAPE = 2048, 2048
ELEMENTS = SHAPE[0] * SHAPE[1]


def layer_of(kind):
    torch.manual_seed(0)
    if kind == "int8":
        return bnb.nn.Linear8bitLt(*SHAPE, has_fp16_weights=False).to("cpu")
    layer = bnb.nn.Linear4bit(*SHAPE, compute_dtype=torch.float32, quant_type="nf4")
    layer.weight.data = layer.weight.data.bfloat16()
    return layer.to("cpu")


def forward_and_backward(layer, casts):
    torch.manual_seed(1)
    inputs = torch.randn(2, SHAPE[0], requires_grad=True)
    with torch.autocast("cpu", enabled=casts):
        outputs = layer(inputs)
    outputs.square().sum().backward()
    assert type(outputs) is type(inputs.grad) is torch.Tensor
    return outputs, inputs.grad


@pytest.mark.parametrize(
    ("kind", "casts", "bytes_each"),
    [("nf4", False, [4, 2, 4]), ("nf4", True, [4, 2, 2]), ("int8", False, [4, 4])],
)
@pytest.mark.parametrize("device", ["cpu", "sim"])
def test_each_unpacked_copy_asks_for_huge_pages(kind, casts, bytes_each, device, monkeypatch):
    sizes, stock = [], _core.prefer_huge_pages
    monkeypatch.setattr(_core, "prefer_huge_pages", lambda one: (sizes.append(one[1]), stock(one)))
    layer = tierflow.offload(layer_of(kind), device=device, host_memory="64MiB")
    found = forward_and_backward(layer, casts)
    assert_same_bits(found, forward_and_backward(layer_of(kind), casts))
    assert [size // ELEMENTS for size in sizes if size >= ELEMENTS] == bytes_each


def wants_huge_pages(address):
    mappings = re.findall(
        r"^(\w+)-(\w+) .*?^VmFlags:(.*?)$", Path("/proc/self/smaps").read_text(), re.M | re.S
    )
    return any(
        int(first, 16) <= address < int(end, 16) and "hg" in flags.split()
        for first, end, flags in mappings
    )


@pytest.mark.skipif(
    not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="the kernel has none"
)
def test_a_weight_that_the_user_unpacks_is_an_ordinary_tensor():
    plain, layer = layer_of("nf4"), tierflow.offload(layer_of("nf4"), device="cpu")
    wanted, found = (
        bnb.functional.dequantize_4bit(one.weight.data, one.weight.quant_state)
        for one in (plain, layer)
    )
    assert_same_bits(found, wanted)
    assert type(found) is torch.Tensor
    assert wants_huge_pages(found.data_ptr() + found.nbytes // 2)
