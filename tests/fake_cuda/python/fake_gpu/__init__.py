"""What the stand-in GPU has seen in this process. It can be imported only under scripts/fake-cuda.

docs/gpu.md lists the environment variables that shape the card.
"""

import ctypes

# PyDLL keeps the GIL, as none of these calls is long.
library = ctypes.PyDLL("libcuda.so.1")
for _counter in ("synchronisations", "kernels", "used_bytes", "pinned_bytes"):
    getattr(library, f"fake_gpu_{_counter}").restype = ctypes.c_uint64
library.fake_gpu_has_context.restype = ctypes.c_bool
library.fake_gpu_launch.argtypes = [ctypes.c_int, ctypes.c_void_p]
library.cudaGetErrorString.restype = ctypes.c_char_p


def synchronisations():
    """How often a thread that launches kernels has waited for one that none had waited for."""
    return library.fake_gpu_synchronisations()


def kernels():
    """How many kernels have run, PyTorch's and tierflow's."""
    return library.fake_gpu_kernels()


def used_bytes(gpu=0):
    """What this process holds of the card, PyTorch's cache included."""
    return library.fake_gpu_used_bytes(gpu)


def pinned_bytes():
    return library.fake_gpu_pinned_bytes()


def has_context(gpu):
    return library.fake_gpu_has_context(gpu)
