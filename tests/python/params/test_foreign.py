"""Parameters that another library has a claim on are refused, or left real."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import tierflow
from models import assert_same_bits, mlp, weights


def test_a_model_that_fsdp_manages_is_refused():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        model = mlp()
        fully_shard(model[2], mesh=init_device_mesh("cpu", (1,)))
        with pytest.raises(tierflow.UsageError, match="cannot offload 2: FSDP manages it"):
            tierflow.offload(model, device="cpu")
        assert type(model[0].weight) is nn.Parameter
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize("mark", ["ds_id", "_hp_mapping"])
def test_a_model_with_the_marks_of_deepspeed_is_refused(mark):
    model = mlp()
    setattr(model[2].weight, mark, 0)
    with pytest.raises(tierflow.UsageError, match="cannot offload 2: DeepSpeed manages it"):
        tierflow.offload(model, device="cpu")
    assert type(model[0].weight) is nn.Parameter


class Quantised(nn.Module):
    def __init__(self, dtype, holder):
        super().__init__()
        self.weight = holder(torch.randint(8, (200, 200)).to(dtype))
        self.scales = nn.Parameter(torch.rand(200, 200), requires_grad=False)

    def forward(self, inputs):
        assert self.weight.data_ptr() and self.scales.data_ptr()
        return inputs @ (self.weight.float() * self.scales).to(inputs.dtype)


@pytest.mark.parametrize("is_built_inside", [False, True])
@pytest.mark.parametrize(
    ("dtype", "holder"),
    [
        (torch.int8, lambda values: nn.Parameter(values, requires_grad=False)),
        (torch.float8_e4m3fn, lambda values: nn.Parameter(values, requires_grad=False)),
        (torch.int32, nn.Buffer),
    ],
)
def test_quantised_layers_stay_real_and_keep_their_types(dtype, holder, is_built_inside):
    def make():
        return mlp().insert(1, Quantised(dtype, holder))

    settings = {"device": "sim", "device_memory": "256KiB", "dtype": "bf16"}
    if is_built_inside:
        with tierflow.init(host_memory="1MiB", **settings):
            model = make()
    else:
        model = tierflow.offload(make(), **settings)
    assert_same_bits(model[1].state_dict(), make()[1].state_dict())
    assert type(model[0].weight) is not nn.Parameter

    optimizer, before = tierflow.AdamW(model.parameters()), model[0].weight.clone()
    model(torch.randn(4, 96, dtype=torch.bfloat16) / 100).sum().backward()
    optimizer.step()
    assert not torch.equal(model[0].weight, before)


class Packed(nn.Parameter):
    __module__ = "bitsandbytes.nn"


class PackedLinear(nn.Module):
    """As those of bitsandbytes, it saves its scale under a key that it does not load."""

    def __init__(self):
        super().__init__()
        self.weight = Packed(torch.ones(200, 200, dtype=torch.uint8), requires_grad=False)
        self.bias = nn.Parameter(torch.randn(200))

    def _save_to_state_dict(self, destination, prefix, keep_vars):
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[f"{prefix}weight.absmax"] = torch.ones(4)


def test_a_checkpoint_leaves_out_what_only_a_quantiser_can_restore(tmp_path):
    saved, loaded = (
        tierflow.offload(mlp(seed).insert(1, PackedLinear()), device="cpu") for seed in (0, 1)
    )
    with pytest.raises(tierflow.UsageError, match=r"cannot save 1\.weight.*frozen=False"):
        tierflow.save(tmp_path, saved)
    tierflow.save(tmp_path, saved, frozen=False)
    tierflow.load(tmp_path, loaded)
    assert_same_bits(weights(loaded), weights(saved))
