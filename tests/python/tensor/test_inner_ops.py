"""An op that calls other ops does so as it would for a plain weight."""

import pytest
import torch
from torch import nn

import tierflow
from models import assert_same_bits


def custom_op(name, function):
    schema = "(Tensor x, Tensor weight) -> Tensor"
    return torch.library.custom_op(f"inner_ops::{name}", function, mutates_args=(), schema=schema)


def correlation(x, weight):
    return torch.fft.irfft(torch.fft.rfft(x) * torch.fft.rfft(weight).conj())


with_own_rule = custom_op("with_own_rule", lambda x, weight: x @ weight)
with_own_rule.register_autocast("cpu", torch.float32)

product = custom_op("product", lambda x, weight: x @ weight)


@torch.autocast("cpu", enabled=False)
def product_in_fp32(x, weight):
    return product(x, weight)


torch.library.define("inner_ops::in_fp32", "(Tensor x, Tensor weight) -> Tensor")
torch.library.impl("inner_ops::in_fp32", "CompositeImplicitAutograd", product_in_fp32)

# No code of the user's runs between these two, as for ops that are written in C++.
torch.library.define("inner_ops::ruled", "(Tensor x, Tensor weight) -> Tensor")
torch.library.impl("inner_ops::ruled", "CompositeImplicitAutograd", product)
torch.library.register_autocast("inner_ops::ruled", "cpu", torch.float32)

CASES = {
    "a custom product inside an op with an autocast rule": torch.ops.inner_ops.ruled,
    "a custom product": product,
    "a custom product inside an op that switches autocast off": torch.ops.inner_ops.in_fp32,
    "a custom op with an autocast rule": with_own_rule,
    "a custom op that conjugates": custom_op("correlation", correlation),
    "a composite of products": lambda x, weight: torch.linalg.multi_dot([x, weight, weight]),
    "a composite that conjugates": lambda _, weight: torch.fft.hfft2(weight),
    "a composite that autocast keeps in fp32": lambda _, weight: torch.pinverse(weight),
    "bilinear": lambda x, weight: nn.functional.bilinear(x[:, :4], x[:, 4:], weight.view(4, 4, 4)),
}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("casts", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_gives_the_bits_of_a_plain_weight(case, casts, mode):
    torch.manual_seed(0)
    x, layer = torch.randn(8, 8), nn.Linear(8, 8)

    def run():
        with mode(), torch.autocast("cpu", enabled=casts):
            return CASES[case](x, layer.weight), x @ x

    wanted = run()
    tierflow.offload(layer, device="sim", host_memory="8MiB")
    assert_same_bits(run(), wanted)
