"""Triton's kernels run in its interpreter, which lacks CUDA's mathematical library."""

import sys
from functools import partial


def adapt():
    for name in ("expm1", "log1p", "tanh"):
        setattr(sys.modules["triton.language.extra.libdevice"], name, partial(_with_numpy, name))


def _with_numpy(name, values):
    import numpy as np

    handle = type(values.handle)(getattr(np, name)(values.handle.data), values.handle.dtype)
    return type(values)(handle, values.type)
