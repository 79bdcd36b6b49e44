"""The tests that need Hypothesis, which a machine for `scripts/gpu-check` may lack."""

import json
from collections import Counter

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import tierflow
from models import BUILDERS, OTHER_BUILDERS, assert_same_bits, build, train, weights
from test_tiers import in_ram, run
from tierflow._checkpoint import values


@pytest.mark.filterwarnings("error:tierflow.*tiles")
@settings(
    max_examples=16,
    derandomize=True,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(
    device=st.sampled_from(["cpu", "sim"]),
    dtype=st.sampled_from(["bf16", "fp32"]),
    host_kib=st.integers(664, 2600),
    device_kib=st.integers(256, 2600),
    activations=st.sampled_from([None, "64KiB"]),
    seed=st.integers(0, 999),
)
def test_random_budgets(tmp_path, device, dtype, host_kib, device_kib, activations, seed):
    result = run(
        build("llama"),
        device=device,
        dtype=dtype,
        host_memory=host_kib << 10,
        device_memory=device_kib << 10,
        activation_memory=activations,
        nvme=tmp_path,
        sim={"seed": seed},
    )
    assert_same_bits(result, in_ram("llama", "cpu", dtype))


@pytest.mark.filterwarnings("error:tierflow.*tiles")
@pytest.mark.parametrize("family", BUILDERS | OTHER_BUILDERS)
def test_blocks_have_the_bits_of_handles(family, device, tmp_path):
    def trained(**placement):
        model = build(family)
        if getattr(model, "supports_gradient_checkpointing", False) and family != "gpt2":
            model.gradient_checkpointing_enable({"use_reentrant": family == "t5"})
        tierflow.offload(model, device=device, dtype="bf16", **placement)
        optimizer = tierflow.AdamW(model.parameters())
        result = train(model, optimizer, steps=2, micro_batches=2, clip=1), weights(model)
        tierflow.close(model)
        return result

    expected = trained(blocks=[])

    # The first example is the least of each range.
    @settings(max_examples=2, derandomize=True, deadline=None)
    @given(
        host_kib=st.integers(1024, 2600),
        device_kib=st.integers(512, 2600),
        activations=st.sampled_from([None, "64KiB"]),
        seed=st.integers(0, 999),
    )
    def check(host_kib, device_kib, activations, seed):
        result = trained(
            host_memory=host_kib << 10,
            device_memory=device_kib << 10,
            activation_memory=activations,
            nvme=tmp_path,
            sim={"seed": seed},
        )
        assert_same_bits(result, expected)

    check()


_KEYS = (
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary()
)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    st.recursive(
        _KEYS | st.sets(_KEYS) | st.dictionaries(_KEYS, st.integers()).map(Counter),
        lambda items: st.lists(items) | st.tuples(items, items) | st.dictionaries(_KEYS, items),
        max_leaves=6,
    )
)
def test_values_come_back_as_they_were(value):
    tensors = []
    text = json.dumps(
        values.encode(value, "x", lambda one: tensors.append(one) or len(tensors) - 1)
    )
    back = values.decode(json.loads(text), tensors.__getitem__)
    assert (back, type(back)) == (value, type(value))
