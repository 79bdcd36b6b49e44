"""Parameters that another library has a claim on are refused."""

import pytest
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import tierflow
from models import mlp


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
