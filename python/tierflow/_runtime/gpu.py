"""Whether the GPU can be used at all."""

import torch

from tierflow import _core
from tierflow._core import CapacityError, ConfigError, Error, format_size

_OLDEST_CAPABILITY = 7, 5
# PyTorch takes 20 MiB at once for any tensor above 1 MiB.
_LEAST_FREE_BYTES = 20 << 20


def obstacle(device: str) -> Error | None:
    """Why "cuda:N" cannot be used. For "cpu", why not a GPU that the machine seems to have."""
    if device == "cpu":
        gpus, why_none, driver_is_old = _core.probe_gpus()
        if gpus > 0:
            return ConfigError(f"PyTorch {torch.__version__} cannot use the GPU")
        return ConfigError(why_none) if driver_is_old or torch.cuda.is_available() else None
    if (capability := torch.cuda.get_device_capability(device)) < _OLDEST_CAPABILITY:
        return ConfigError(
            "{} ({}) has compute capability {}.{}, and tierflow needs {}.{} or more".format(
                device, torch.cuda.get_device_name(device), *capability, *_OLDEST_CAPABILITY
            )
        )
    try:
        free = free_bytes(torch.device(device))
    except RuntimeError as error:
        if "out of memory" not in str(error):
            raise
        free = 0  # Not even a context fits.
    # What PyTorch holds may be the model itself, which is about to leave.
    if free + torch.cuda.memory_reserved(device) >= _LEAST_FREE_BYTES:
        return None
    return CapacityError(
        f"{device} is full, with {format_size(free)} free (nvidia-smi shows what holds it)"
    )


def free_bytes(device: torch.device) -> int:
    """PyTorch keeps the memory that it has freed, where the runtime cannot get it."""
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0]
