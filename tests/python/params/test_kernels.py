"""Code that takes raw pointers, and `torch.compile`, follow plain PyTorch while weights stream."""

import ctypes
import os
import subprocess
import sysconfig
from pathlib import Path

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint

import tierflow
from models import assert_same_bits, build, loss_of
from test_blocks import WIDTH, assert_follows_plain, gradients, product, stack


def at_address(weight):
    array = (ctypes.c_float * weight.numel()).from_address(weight.data_ptr())
    return torch.frombuffer(array, dtype=torch.float32).view(weight.shape)


def function_of(multiply):
    """x @ weight, from `multiply(x, weight, transposed)`."""

    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.save_for_backward(x, weight)
            return multiply(x, weight, False)

        @staticmethod
        def backward(ctx, gradient):
            x, weight = ctx.saved_tensors
            return multiply(gradient.contiguous(), weight, True), x.t() @ gradient

    return Product.apply


def through_ctypes(x, weight, transposed):
    return x @ (at_address(weight).t() if transposed else at_address(weight))


def assert_kernel_follows_plain(multiply, settings, torch_device, outside):
    kernel = function_of(multiply)

    def with_a_fused_loss(model, step):
        x = torch.linspace(-1, step, 2 * WIDTH, device=torch_device).view(2, -1)
        return kernel(model(x), model[0].weight).square().mean()

    def make():
        return stack(lambda layer, x: layer.norm(kernel(x, layer.weight)), layers=12)

    loss = with_a_fused_loss if outside else loss_of
    model = assert_follows_plain(make, settings, torch_device, loss, steps=3)
    assert tierflow.stats(model).moved_bytes["disk_read"]["weight"] > 0


@pytest.mark.parametrize("device", ["cpu", "sim"])
@pytest.mark.parametrize("blocks", [None, []])
def test_a_function_that_reads_data_ptr(blocks, on_disk, torch_device):
    assert_kernel_follows_plain(through_ctypes, {**on_disk, "blocks": blocks}, torch_device, True)


# It includes the tensor's own header alone, which takes a tenth of the time of <torch/extension.h>.
EXTENSION = """
#include <c10/core/TensorImpl.h>

extern "C" void multiply(c10::TensorImpl* x, c10::TensorImpl* weight, bool transposed,
                         c10::TensorImpl* out) {
  const auto* a = static_cast<const float*>(x->data());
  const auto* b = static_cast<const float*>(weight->data());
  auto* c = static_cast<float*>(out->mutable_data());
  const long n = weight->size(0);
  for (long at = 0; at < x->numel(); ++at) {
    const long row = at / n, j = at % n;
    for (long k = 0; k < n; ++k) c[at] += a[row * n + k] * b[transposed ? j * n + k : k * n + j];
  }
}
"""


@pytest.mark.parametrize("device", ["cpu"])
def test_a_cpp_extension(on_disk, torch_device, tmp_path):
    home, library = Path(torch.__file__).parent, tmp_path / "extension.so"
    compiler = [os.environ.get("CXX", "c++"), "-std=c++20", "-shared", "-fPIC", "-o", library]
    paths = [f"-I{home}/include", f"-I{sysconfig.get_path('include')}", f"-L{home}/lib"]
    subprocess.run([*compiler, *paths, "-xc++", "-", "-lc10"], input=EXTENSION.encode(), check=True)
    extension = ctypes.CDLL(str(library))

    def multiply(x, weight, transposed):
        out = torch.zeros_like(x)
        first, second, third = (ctypes.c_void_p(one._cdata) for one in (x, weight, out))
        extension.multiply(first, second, transposed, third)
        return out

    assert_kernel_follows_plain(multiply, on_disk, torch_device, False)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_triton_kernel(on_disk, torch_device, monkeypatch):
    if torch_device.type == "cpu":
        monkeypatch.setenv("TRITON_INTERPRET", "1")
    triton = pytest.importorskip("triton")
    tl = globals()["tl"] = pytest.importorskip("triton.language")  # The kernel looks it up there.

    @triton.jit
    def doubled(weight, out, COUNT: tl.constexpr, BLOCK: tl.constexpr):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(out + at, 2 * tl.load(weight + at, at < COUNT), at < COUNT)

    def multiply(x, weight, transposed):
        matrix = x.new_empty(weight.shape)
        doubled[(triton.cdiv(weight.numel(), 8192),)](weight, matrix, weight.numel(), 8192)
        return x @ (matrix.t() if transposed else matrix) / 2

    assert_kernel_follows_plain(multiply, on_disk, torch_device, True)


def test_outside_any_call_only_a_small_weight_has_an_address():
    model = tierflow.offload(stack(layers=1), device="cpu")
    with pytest.raises(tierflow.UsageError, match=r"0\.weight.*materialize.*exclude"):
        model[0].weight.data_ptr()
    bias = at_address(model[0].norm.bias)
    bias.fill_(2)
    model(torch.ones(WIDTH)).sum().backward()
    tierflow.SGD(model.parameters(), lr=0.5).step()
    assert_same_bits(bias, torch.full((WIDTH,), 1.5))


def compile_forward(layers, **options):
    for layer in layers:
        layer.forward = torch.compile(layer.forward, **options)


def compile_in_place(layers, **options):
    for layer in layers:
        layer.compile(**options)


def compile_wrapped(layers, **options):
    for index, layer in enumerate(layers):
        layers[index] = torch.compile(layer, **options)


@pytest.fixture
def compiler():
    torch._dynamo.reset()
    counters.clear()
    yield
    torch._dynamo.reset()


@pytest.mark.parametrize("before_offload", [False, True])
@pytest.mark.parametrize("way", [compile_forward, compile_in_place, compile_wrapped])
def test_one_graph_serves_all_blocks(way, before_offload, compiler, tmp_path):
    def run(offload):
        model = stack()
        for step in (way, offload) if before_offload else (offload, way):
            step(model, **({"backend": "aot_eager", "fullgraph": True} if step is way else {}))
        model(torch.ones(2, WIDTH, requires_grad=True)).square().mean().backward()
        return list(gradients(model).values())

    ours = run(
        lambda m: tierflow.offload(
            m, device="sim", host_memory="544KiB", nvme=tmp_path, device_memory="256KiB"
        )
    )
    assert counters["stats"]["unique_graphs"] == 1 and not counters["graph_break"]
    assert_same_bits(ours, run(lambda _: None))


@pytest.mark.parametrize("takes_turns", [False, True])
def test_a_block_is_compiled_again_while_it_has_gradients(takes_turns, compiler):
    def run(model, takes_turns=False):
        torch._dynamo.reset()
        compile_in_place(model, backend="aot_eager", fullgraph=True)

        def loss(rows):
            return model(torch.ones(rows, WIDTH, requires_grad=True)).square().mean()

        loss(2).backward()
        if takes_turns:
            list(tierflow.accumulate(model, [3, 1], loss))
        else:
            loss(3).backward()
            loss(1).backward()
        with torch.inference_mode():
            return loss(2), gradients(model)

    ours = run(tierflow.offload(stack(), device="sim", device_memory="256KiB"), takes_turns)
    assert_same_bits(ours, run(stack()))


def test_inductor_compiles_a_block(compiler, tmp_path):
    def run(offload):
        model = offload(stack(lambda layer, x: x + x @ layer.weight))
        compile_in_place(model, fullgraph=True)
        model(torch.ones(2, WIDTH, requires_grad=True)).square().mean().backward()
        return gradients(model)

    ours = run(
        lambda model: tierflow.offload(model, device="cpu", host_memory="544KiB", nvme=tmp_path)
    )
    assert_same_bits(ours, run(lambda model: model))


def test_compiling_a_whole_model_breaks_only_between_blocks(compiler):
    graphs = []

    def backend(graph, _inputs):
        graphs.append(graph)
        return graph

    model, plain = tierflow.offload(build("llama"), device="cpu"), build("llama")
    model.config.use_cache = False  # A cache gives each layer a graph of its own.
    loss_of(torch.compile(model, backend=backend), 0).backward()
    loss_of(plain, 0).backward()
    assert_same_bits(gradients(model), gradients(plain))
    nodes = [list(one.graph.nodes) for graph in graphs for one in graph.modules()]
    linears = [sum(node.target is nn.functional.linear for node in one) for one in nodes]
    assert [count for count in linears if count > 1] == [7]
    traces = [node.meta.get("stack_trace") or "" for one in nodes for node in one]
    assert not any("python/tierflow/" in trace for trace in traces)


def test_a_checkpoint_around_each_block_leaves_it_compiled(compiler):
    class Recomputing(nn.Sequential):
        def forward(self, x):
            for index, layer in enumerate(self):
                x = checkpoint(layer, x, use_reentrant=False) if index else layer(x)
            return x

    def use(layer, x):
        return product(layer, x) + (1 if torch.compiler.is_compiling() else torch.nan)

    model = tierflow.offload(Recomputing(*stack(use, layers=3)), device="cpu")
    plain = stack(lambda layer, x: product(layer, x) + 1, layers=3)
    for one in (torch.compile(model, backend="eager"), plain):
        one(torch.ones(2, WIDTH, requires_grad=True)).square().mean().backward()
    assert_same_bits(gradients(model), gradients(plain))


def test_a_compiled_part_of_a_block(compiler):
    part = torch.compile(product, backend="aot_eager", fullgraph=True)
    assert_follows_plain(lambda: stack(lambda *args: part(*args), 3), {"device": "cpu"}, "cpu")
    assert counters["stats"]["unique_graphs"] <= 4  # With and without an input gradient, twice.
