import gc
import os
import signal

import pytest
import torch

# The models are so small that more threads only wait for each other.
torch.set_num_threads(1)
os.environ.setdefault("HF_HUB_OFFLINE", "1")
# A shell starts a background job with Ctrl-C ignored, and some tests send it.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Walking the imported libraries again and again would take a quarter of the time."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU, or scripts/fake-cuda")


@pytest.fixture
def fake_gpu():
    """The stand-in's counters, for a test that a real card cannot run. Mark the test `cuda`."""
    return pytest.importorskip("fake_gpu", reason="needs scripts/fake-cuda")


@pytest.fixture(params=["cpu", "sim", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return request.param


@pytest.fixture
def settings(device):
    """On a discrete device, a budget that makes the larger weights of a test model stream."""
    return {"device": device, "device_memory": "256KiB"}


@pytest.fixture
def torch_device(device):
    return torch.device("cuda:0" if device == "cuda" else "cpu")


@pytest.fixture
def on_disk(settings, tmp_path):
    """Most weights of a test model are on disk too, and each op's still fit in the window."""
    return {**settings, "host_memory": "544KiB", "nvme": tmp_path}


@pytest.fixture
def fresh_accelerate():
    """Accelerate keeps the first precision and accumulation that it is given for the process."""
    from accelerate.state import AcceleratorState, GradientState

    yield
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
