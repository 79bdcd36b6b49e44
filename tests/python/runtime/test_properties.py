"""The tests that need Hypothesis, which a machine for `scripts/gpu-check` may lack."""

import json
from collections import Counter

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from models import assert_same_bits, build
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
