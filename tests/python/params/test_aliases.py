"""Memory that the user can reach by another name behaves as in plain PyTorch."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

import tierflow
from models import assert_same_bits, loss_of, mlp, train, weights
from tierflow._tensor.handle import Handle, source_of

pytestmark = pytest.mark.filterwarnings("ignore:tierflow.*shares its memory")
aten = torch.ops.aten


def is_offloaded(parameter):
    return type(parameter) is Handle and source_of(parameter).in_memory() is None


def steps(model, library, count=2):
    train(model, library.SGD(model.parameters(), lr=0.1), count)


def view_from_before(model, offload, library):
    view, column = model[0].weight.detach().t(), model[2].weight.data[:, 3]
    offload()
    steps(model, library)
    column.fill_(0.5)
    steps(model, library)
    return view, column


def state_dict_from_before(model, offload, library):
    state = model.state_dict()
    offload()
    steps(model, library)
    model.load_state_dict(mlp(1).state_dict())
    return dict(state)


def attribute_in_the_graph(model, offload, library):
    calls = []
    model[0].weight.register_hook(lambda _: calls.append(1))
    model.transposed = model[0].weight.t()
    offload()
    optimizer = library.SGD(model.parameters(), lr=0.1)
    for _ in range(2):
        model.transposed.square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    return len(calls), model.transposed.detach()


def graph_from_before(model, offload, library):
    loss = loss_of(model, 0)
    offload()
    (loss + loss_of(model, 1)).backward()
    library.SGD(model.parameters(), lr=0.1).step()


def graph_from_before_unwrap(model, offload, library):
    offload()

    loss = (model[0].bias * model[0].bias.detach().clone()).sum()
    if library is tierflow:
        tierflow.unwrap(model)
    loss.backward()
    return model[0].bias.grad


def flat_vector(model, offload, library):
    offload()
    flat = parameters_to_vector(model.parameters()).detach()
    vector_to_parameters(flat, model.parameters())
    flat.mul_(0.5)
    steps(model, library)
    with torch.no_grad():
        model[2].bias.add_(1)
    kept = flat.clone()
    flat.mul_(2)
    del flat
    steps(model, library)
    assert library is not tierflow or all(map(is_offloaded, model.parameters()))
    return kept


def strided_data(model, offload, library):
    offload()
    fused = torch.randn(200, 300) / 10
    model[0].weight.data = fused[:, 100:196]
    fused.mul_(0.5)
    steps(model, library)
    model[0].weight.data[0] = 1
    return fused


def data_of_another_type(model, offload, library):
    offload()
    half = torch.ones(200, dtype=torch.bfloat16)
    model[0].bias.data = half
    half.mul_(3)


def data_put_back(model, offload, library):
    offload()
    old, other = model[0].weight.data, torch.zeros(200, 96)
    model[0].weight.data = other
    model[0].weight.data = old
    other.add_(1)
    old.mul_(0.5)
    steps(model, library)
    return old.clone(), other


def gradient_data(model, offload, library):
    offload()
    optimizer, memory = library.SGD(model.parameters(), lr=0.1), torch.ones(200)
    for step in range(2):
        loss_of(model, step).backward()
        model[0].bias.grad.data = memory
        model[2].bias.grad.data = model[2].bias.grad.data.clamp(max=0)
        memory.mul_(2)
        loss_of(model, 9).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
        memory.add_(0.25)
    return memory


def own_buffers(assign, before):
    def program(model, offload, library):
        buffers = [torch.zeros(parameter.shape) for parameter in model.parameters()]
        if not before:
            offload()
        for parameter, buffer in zip(model.parameters(), buffers, strict=True):
            parameter.grad = assign(buffer)
        if before:
            offload()
        optimizer = library.SGD(model.parameters(), lr=0.1)
        for step in range(3):
            torch._foreach_zero_(buffers)
            loss_of(model, step).backward()
            optimizer.step()
        return buffers

    return program


def gradient_kept_by_a_hook(model, offload, library):
    kept = []
    model[0].bias.register_post_accumulate_grad_hook(lambda one: kept.append(one.grad))
    offload()
    loss_of(model, 0).backward()
    loss_of(model, 1).backward()
    return kept[0].clone()


@torch.no_grad()
def undeclared_views(model, offload, library):
    offload()
    weight = model[0].weight
    torch.kron(torch.ones(20, 8), torch.ones(10, 12), out=weight)
    aten._unsafe_view(model[0].bias, (2, 100))[1].fill_(2)
    weight.unsafe_split(50)[1].mul_(3)
    weight.unsafe_chunk(2, 1)[0].add_(1)
    weight.unsafe_split_with_sizes([1, 199])[0].zero_()


@torch.no_grad()
def storage_by_address(model, offload, library):
    offload()
    row = model[0].weight[7]
    return (
        torch.as_strided_copy(row, (3, 2), (96, 1), 5),
        torch.as_strided_scatter(row, torch.ones(4), (4,), (2,), 7 * 96 + 1),
        row.as_strided((2, 96), (96, 1)).clone(),
        row.is_set_to(model[0].weight[7]),
        row.is_set_to(model[0].weight[8]),
    )


PROGRAMS = {
    **{
        one.__name__: one
        for one in (
            view_from_before,
            state_dict_from_before,
            attribute_in_the_graph,
            graph_from_before,
            graph_from_before_unwrap,
            flat_vector,
            strided_data,
            data_of_another_type,
            data_put_back,
            gradient_data,
            gradient_kept_by_a_hook,
            undeclared_views,
            storage_by_address,
        )
    },
    "own_buffers": own_buffers(lambda one: one, before=False),
    "own_buffers_detached": own_buffers(torch.detach, before=False),
    "own_buffers_from_before": own_buffers(lambda one: one, before=True),
}


@pytest.mark.parametrize("program", PROGRAMS)
def test_gives_what_plain_pytorch_gives(program, on_disk, torch_device):
    def run(offload, library):
        with torch_device:
            model = mlp()
            result = PROGRAMS[program](model, lambda: offload(model), library)
            return result, weights(model)

    ours = run(lambda model: tierflow.offload(model, **on_disk), tierflow)
    torch.testing.assert_close(ours, run(lambda _: None, torch.optim))


def test_memory_is_shared_only_while_the_user_holds_it():
    model = mlp()
    view = model[0].weight.data[0]
    tierflow.offload(model, device="cpu")
    with pytest.warns(UserWarning, match="0.weight shares its memory"):
        steps(model, tierflow)
    assert [is_offloaded(one) for one in model.parameters()] == [False, True, True, True]
    view.fill_(3)
    del view
    assert is_offloaded(model[0].weight)
    assert model[0].weight[0].tolist() == [3] * 96


def test_temporaries_and_gradients_that_nobody_holds_leave_memory():
    model = nn.Sequential(*(nn.Linear(96, 96) for _ in range(8)))
    tierflow.offload(model, device="cpu")
    for parameter in model.parameters():
        parameter.data = parameter.data * 0.5
        parameter.grad = torch.zeros_like(parameter)
    assert sum(one._source.real is not None for one in model.parameters()) <= 1
    loss_of(model, 0).backward()
    assert all(is_offloaded(one) and is_offloaded(one.grad) for one in model.parameters())


def test_shared_memory_is_saved_loaded_materialized_and_unwrapped(tmp_path):
    model = tierflow.offload(mlp(), device="cpu")
    memory = torch.zeros(200)
    model[0].bias.data = memory
    memory.fill_(1)
    tierflow.save(tmp_path / "saved", model)
    with tierflow.materialize(model):
        model[0].bias.data.fill_(2)
    assert memory.tolist() == [2] * 200
    tierflow.load(tmp_path / "saved", model)
    assert memory.tolist() == [1] * 200
    tierflow.unwrap(model)
    memory.fill_(3)
    assert model[0].bias.tolist() == [3] * 200


def test_views_follow_an_excluded_weight():
    model = mlp()
    view = model[0].weight.detach().t()
    steps(tierflow.offload(model, device="cpu", exclude="0"), tierflow)
    assert_same_bits(view.t(), model[0].weight.detach())


def test_two_weights_in_one_memory_are_refused():
    model = mlp()
    model.column = nn.Parameter(model[0].weight.data[:, 0], requires_grad=False)
    with pytest.raises(tierflow.UsageError, match="overlap"):
        tierflow.offload(model, device="cpu")

    halves = nn.ParameterList(torch.randn(4, 6).split(3, dim=1))
    expected = copy.deepcopy(weights(halves))
    assert_same_bits(weights(tierflow.offload(halves, device="cpu")), expected)
    memory = torch.ones(13)
    halves[0].data = memory[:12].view(4, 3)
    with pytest.raises(tierflow.UsageError, match="tie them"):
        halves[1].data = memory[1:].view(4, 3)


def test_sparse_gradients_stay_sparse_for_other_optimizers(settings, torch_device):
    torch.manual_seed(0)
    plain = nn.Embedding(50, 8, sparse=True).to(torch_device)
    ours = tierflow.offload(copy.deepcopy(plain), **settings)
    for model in (ours, plain):
        optimizer = torch.optim.SparseAdam(model.parameters())
        for rows in ([1, 2, 2], [2, 7]):
            for _ in range(2):
                model(torch.tensor(rows, device=torch_device)).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    assert_same_bits(weights(ours), weights(plain))


def test_a_sparse_product_keeps_what_its_backward_pass_reads():
    plain = nn.Embedding(4, 8)
    ours = tierflow.offload(copy.deepcopy(plain), device="cpu")
    for model in (ours, plain):
        torch.sparse.mm(
            torch.ones(4, 4).tril().to_sparse_csr(), model.weight, "amax"
        ).sum().backward()
    assert_same_bits(ours.weight.grad.clone(), plain.weight.grad)


@pytest.mark.filterwarnings("ignore:An output with one or more elements was resized")
@torch.no_grad()
def test_an_op_that_changes_the_strides_of_its_out_is_refused():
    model = tierflow.offload(nn.Embedding(4, 3), device="cpu")
    before = weights(model)
    with pytest.raises(tierflow.UsageError, match="resize"):
        nn.functional.linear(torch.ones(3), torch.ones(4, 3), out=model.weight[:, 1])
    assert_same_bits(weights(model), before)


@torch.no_grad()
def test_the_rank_of_a_weight_reaches_out():
    matrix_rank = torch.linalg.matrix_rank  # As an import at the top of a file takes it.
    model = tierflow.offload(nn.Embedding(5, 5), device="cpu")
    for tolerances in ({}, {"tol": 1e-6}, {"tol": torch.tensor(1e-6)}, {"atol": torch.tensor(0.0)}):
        rank = torch.tensor(0)
        assert matrix_rank(model.weight, **tolerances, out=rank) is rank
        assert rank == 5


@pytest.mark.parametrize("dims", [(), (1,)])
def test_the_product_of_a_weight_has_the_plain_gradient(dims):
    plain = nn.Embedding.from_pretrained(torch.tensor([[2, torch.nan], [3, 0.7]]), freeze=False)
    ours = tierflow.offload(copy.deepcopy(plain), device="cpu")
    for model in (plain, ours):
        model.weight.prod(*dims).sum().backward()
    torch.testing.assert_close(
        ours.weight.grad.clone(), plain.weight.grad, rtol=0, atol=0, equal_nan=True
    )


def test_a_tied_embedding_adds_its_gradients_in_place():
    table, rows = tierflow.offload(nn.Embedding(300, 64), device="cpu"), torch.tensor([1, 2])
    hidden = table(rows)
    loss = nn.functional.linear(hidden, table.weight).sum()
    with torch.profiler.profile(record_shapes=True) as profile:
        loss.backward()
    sums = [one.name for one in profile.events() if one.input_shapes[:2] == [[300, 64]] * 2]
    assert "aten::add_" in sums
    assert "aten::add" not in sums
