"""A parameter's fp32 master, as a tensor."""

import torch

from tierflow._core import Field, UsageError
from tierflow._params.adopt import record_excluded
from tierflow._params.materialize import pull, push
from tierflow._params.parameters import record_of
from tierflow._runtime.record import Record
from tierflow._runtime.sources import CPU, FieldSource
from tierflow._tensor.handle import Handle, make_handle


def master(parameter: torch.Tensor) -> torch.Tensor:
    """The fp32 values that training keeps for an offloaded parameter, on the parameter's device.

    The tensor follows later steps and takes no memory. An op moves only the part that it uses, and
    a write to it sets the weight too.
    """
    if not isinstance(parameter, torch.Tensor):
        raise TypeError(f"expected a parameter, not {type(parameter).__name__}")
    record_excluded([parameter])
    if (record := record_of(parameter)) is None:
        raise UsageError(
            f"a {parameter.dtype} tensor of shape {tuple(parameter.shape)} is not a whole "
            "floating-point parameter of an offloaded model, so it has no master"
        )
    if record.dtype == torch.float32:
        return parameter.detach()
    return master_handle(Master(record, parameter))


class Master(FieldSource):
    """The weight joined with its remainder. It keeps the real values of `parameter` in step."""

    def __init__(self, record: Record, parameter: torch.Tensor | None = None) -> None:
        super().__init__(record, Field.remainder)
        self.dtype, self.device = torch.float32, record.session.device
        self._parameter = parameter

    def read(self, first: int, count: int, device: torch.device) -> torch.Tensor:
        if (parameter := self._present_parameter()) is not None:
            push(parameter, self.record)
        values = torch.empty(count, dtype=torch.float32, device=CPU)
        self.record.read_master(first, values)
        return values.to(device)

    def write(self, first: int, values: torch.Tensor) -> None:
        if (parameter := self._present_parameter()) is not None:
            push(parameter, self.record)
        self.record.before_weight_changes()
        self.record.write_master(first, values.cpu())
        if parameter is not None:
            pull(parameter, self.record)
            torch.autograd.graph.increment_version(parameter)

    def _present_parameter(self) -> torch.Tensor | None:
        parameter = self._parameter
        return None if parameter is None or record_of(parameter) is not self.record else parameter


def master_handle(source: Master) -> Handle:
    with torch.inference_mode(False):
        return make_handle(source, source.record.shape, source.record.stride, 0, torch.float32)
