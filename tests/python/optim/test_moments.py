"""`moment_dtype`."""

import pytest
import torch

import tierflow
from models import assert_same_bits, build, masters, mlp, tensors_in, train

small_types = pytest.mark.parametrize("moment_dtype", ["bf16", "int8"])


def start(model, moment_dtype, **placement):
    tierflow.offload(
        model, dtype="bf16", moment_dtype=moment_dtype, **{"device": "cpu", **placement}
    )
    return model, tierflow.AdamW(model.parameters())


@small_types
def test_placement_and_a_resume_change_no_bit(moment_dtype, on_disk, tmp_path):
    device = on_disk["device"].replace("sim", "cpu")
    unbroken = start(build("llama"), moment_dtype, device=device)
    train(*unbroken, steps=4, clip=1.0)

    first = start(build("llama"), moment_dtype, **on_disk)
    train(*first, steps=2, clip=1.0)
    assert tierflow.stats(first[0]).held_bytes["disk"]["moment2"] > 0
    tierflow.save(tmp_path / "saved", *first)
    loaded = start(build("llama", seed=1), moment_dtype, **on_disk)
    tierflow.load(tmp_path / "saved", *loaded)
    copied = start(build("llama", seed=1), moment_dtype, device=device)
    copied[0].load_state_dict(first[0].state_dict())
    copied[1].load_state_dict(first[1].state_dict())
    for run in (first, loaded, copied):
        train(*run, steps=2, first=2, clip=1.0)
        assert_same_bits(masters(*run), masters(*unbroken))


@pytest.mark.parametrize(("moment_dtype", "each"), [(torch.bfloat16, 2), (torch.int8, 1)])
def test_a_moment_takes_the_bytes_of_its_type(moment_dtype, each):
    model, _ = start(torch.nn.Linear(256, 256, bias=False), moment_dtype)
    held = tierflow.stats(model).held_bytes["host"]
    assert held["moment1"] == held["moment2"] == each * 256 * 256


@pytest.mark.parametrize(("moment_dtype", "most"), [("bf16", 0.02), ("int8", 0.15)])
def test_the_weights_travel_where_fp32_moments_take_them(moment_dtype, most):
    ways = []
    for one in ("fp32", moment_dtype):
        run = start(mlp(), one)
        before = run[0][0].weight.detach().float().clone()
        train(*run, steps=20)
        ways.append(masters(*run)["0.weight"] - before)
    assert 0 < (ways[1] - ways[0]).norm() / ways[0].norm() < most


@small_types
def test_a_checkpoint_loads_with_another_type(moment_dtype, tmp_path):
    wide, small, again = (start(mlp(), one) for one in ("fp32", moment_dtype, "fp32"))
    train(*wide, steps=2)
    tierflow.save(tmp_path / "wide", *wide)
    tierflow.load(tmp_path / "wide", *small)
    tierflow.save(tmp_path / "small", *small)
    tierflow.load(tmp_path / "small", *again)
    tierflow.save(tmp_path / "again", *again)
    exact, rounded = (tensors_in(tmp_path / name) for name in ("wide", "small"))
    assert_same_bits(tensors_in(tmp_path / "again"), rounded)
    assert_same_bits(rounded["0.weight"], exact["0.weight"])
    for key in ("0.weight/moment1", "0.weight/moment2"):
        assert 0 < (rounded[key] - exact[key]).norm() / exact[key].norm() < 0.04


def test_another_type_is_refused():
    with pytest.raises(tierflow.ConfigError, match=r"moment_dtype='fp16'.*\"int8\""):
        tierflow.offload(mlp(), moment_dtype="fp16")
