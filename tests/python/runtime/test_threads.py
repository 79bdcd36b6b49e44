"""Several threads use one model."""

import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import tierflow
from models import assert_same_bits, loss_of, mlp, train, weights
from tierflow._params.parameters import record_of


@pytest.fixture
def pool():
    """Frequent switches make races likely."""
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    with ThreadPoolExecutor(4) as threads:
        yield threads
    sys.setswitchinterval(interval)


def deep():
    torch.manual_seed(0)
    return nn.Sequential(*(one for _ in range(6) for one in (nn.Linear(160, 160), nn.Tanh())))


def test_forward_and_backward_give_the_plain_gradients(pool, settings, torch_device):
    ours, plain = tierflow.offload(deep(), **settings), deep().to(torch_device)
    batches = torch.randn(4, 3, 160).to(torch_device)
    for batch in batches:
        plain(batch).square().mean().backward()
    for _ in range(10):
        ours.zero_grad()
        list(pool.map(lambda batch: ours(batch).square().mean().backward(), batches))
        for one, other in zip(ours.parameters(), plain.parameters(), strict=True):
            assert type(one.grad) is not torch.Tensor
            torch.testing.assert_close(one.grad.clone(), other.grad)
    assert all("blocks are not leased" in note for note in tierflow.stats(ours).notes)


def test_a_gradient_stays_real_while_another_thread_may_add_to_it(pool):
    model = tierflow.offload(nn.Linear(4, 4, bias=False), device="cpu")
    arrived, go = threading.Event(), threading.Event()

    def pause_once(_):
        if not arrived.is_set():
            arrived.set()
            go.wait()

    model.weight.register_hook(pause_once)
    paused = pool.submit(model(torch.ones(4)).sum().backward)
    arrived.wait()
    model(torch.ones(4)).sum().backward()
    meanwhile = type(model.weight.grad)
    go.set()
    paused.result()
    assert meanwhile is torch.Tensor is not type(model.weight.grad)
    assert model.weight.grad.tolist() == [[2] * 4] * 4


def test_training_goes_on_while_another_thread_evaluates(pool, on_disk, torch_device):
    ours, alone = (tierflow.offload(mlp(), **on_disk) for _ in range(2))
    done = threading.Event()

    @torch.no_grad()
    def evaluate():
        while not done.is_set():
            ours(torch.ones(8, 96, device=torch_device))

    evaluating = pool.submit(evaluate)
    try:
        for model in (ours, alone):
            optimizer = tierflow.AdamW(model.parameters())
            for step in range(10):
                train(model, optimizer, 1, first=step)
                model[0].weight.data.clamp_(-0.1, 0.1)
            done.set()
    finally:
        done.set()
    evaluating.result()
    assert_same_bits(weights(ours), weights(alone))


def test_step_waits_for_the_lease_of_another_thread_and_refuses_its_own(pool):
    model = tierflow.offload(mlp(), device="cpu")
    optimizer, record = tierflow.SGD(model.parameters(), lr=1), record_of(model[0].weight)
    loss_of(model, 0).backward()
    lease, _ = record.session.lease([(record, 0, 96)])
    with pytest.raises(tierflow.UsageError, match="in use"):
        optimizer.step()
    lease.release()

    lease, _ = pool.submit(record.session.lease, [(record, 0, 96)]).result()
    handler = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.2)
            optimizer.step()
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, handler)
    assert_same_bits(weights(model), weights(mlp()))
    threading.Timer(0.05, lease.release).start()
    optimizer.step()
    assert tierflow.stats(model).steps == 1
